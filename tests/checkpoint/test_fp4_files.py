"""FP4 checkpoints: against the files of other tools, and transformers' own loader."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.utils import to_blocked

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError

from support import fp4, models, tiny
from support.checkpoints import config_of, tensors_in, write_model
from support.commands import command
from support.needs import shared

K = "model.layers.0.self_attn.k_proj"
SAMPLES = ["llmcompressor-mxfp4", "llmcompressor-nvfp4", "llmcompressor-nvfp4a16"]
SAMPLES += ["modelopt-mxfp4", "modelopt-nvfp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def sample(name):
    return shared(f"fp4-and-static/{name}")


def llama():
    return shared("checkpoints/llama-bf16")


def values(folder):
    found = checkpoint.open(folder).items()
    return {n: fp8.dequantize(x) for n, x in found if isinstance(x, fp8.ScaledArray)}


def assert_same_values(folder, other, rtol=0):
    actual, expected = values(folder), values(other)
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        np.testing.assert_allclose(x, expected[name], rtol=rtol, atol=0)


def edited(folder, out, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    return write_model(out, tensors, config_of(folder))


@pytest.mark.parametrize("name", SAMPLES)
def test_each_writers_own_values(name, tmp_path):
    expected, dtype = (
        np.load(sample(name) / "expected.npy"),
        "bfloat16" if "llm" in name else "float32",
    )
    found = fp8.dequantize(checkpoint.open(sample(name))[f"{K}.weight"], dtype=dtype)
    np.testing.assert_array_equal(found.astype(np.float32), expected)
    checkpoint.dequantize(sample(name), tmp_path / "out", dtype=dtype)
    np.testing.assert_array_equal(tensors_in(tmp_path / "out")[f"{K}.weight"].float(), expected)
    plain = models.logits(models.load(tmp_path / "out", dtype=torch.float32))
    ours = models.logits(fp8.torch.load(sample(name)))
    assert (ours - plain).norm() < (1e-4 if dtype == "float32" else 1e-2) * plain.norm()
    verdicts = checkpoint.check(sample(name)).verdicts
    assert verdicts["transformers"] == ("loads" if "llm" in name else "fails")
    modelopt = "fails" if name == "modelopt-mxfp4" else "unverified"
    assert verdicts["vllm"] == ("loads" if "llm" in name else modelopt)


def test_nvfp4_has_modelopts_bytes():
    original, theirs = tensors_in(llama()), tensors_in(sample("modelopt-nvfp4"))
    for module in (name.removesuffix(".weight_scale_2") for name in theirs if name.endswith("_2")):
        whole = theirs[f"{module}.weight_scale_2"]
        alone = module.endswith(("o_proj", "down_proj"))  # the others share theirs
        ours = fp8.quantize(
            original[f"{module}.weight"], "nvfp4", tensor_scale=None if alone else whole
        )
        assert ours.tensor_scale == whole
        assert torch.equal(ours.scale.float(), theirs[f"{module}.weight_scale"].float())
        assert torch.equal(ours.data, theirs[f"{module}.weight"])


@pytest.mark.parametrize("name", ["llmcompressor-nvfp4", "llmcompressor-mxfp4"])
def test_four_bit_activations(name):
    theirs = models.logits(models.load(sample(name))).float()
    quantized, wide = (
        models.logits(fp8.torch.load(sample(name), activations=a)) for a in (True, False)
    )
    assert (quantized - theirs).norm() < (wide - theirs).norm()


def test_gpt_oss(tmp_path):
    folder, name = sample("gptoss-mxfp4"), "model.layers.0.mlp.experts.gate_up_proj"
    np.testing.assert_array_equal(values(folder)[name], np.load(folder / "expected.npy"))
    theirs = models.load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    checkpoint.dequantize(folder, tmp_path / "out")
    models.assert_same_weights(models.load(tmp_path / "out"), theirs)
    models.assert_same_weights(fp8.torch.load(folder, dtype="bfloat16"), theirs)
    assert checkpoint.check(folder).ok


def deepseek_v4(folder, spread):
    torch.manual_seed(0)
    packed = torch.randint(256, (256, 128), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-10 - spread, -9, (256, 8))
    tensors = {
        "layers.0.ffn.experts.0.w1.weight": packed.view(torch.int8),
        "layers.0.ffn.experts.0.w1.scale": scales.to(torch.float8_e8m0fnu),
        "layers.0.attn.wo_b.weight": torch.ones(128, 128).to(torch.float8_e4m3fn),
        "layers.0.attn.wo_b.scale": torch.full((1, 1), 0.25).to(torch.float8_e8m0fnu),
    }
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    write_model(
        folder,
        tensors,
        {"model_type": "deepseek_v4", "expert_dtype": "fp4", "quantization_config": settings},
    )
    elements = torch.stack([E2M1[(packed % 16).long()], E2M1[(packed // 16).long()]], -1)
    return (elements.view(256, 256) * scales.repeat_interleave(32, 1)).numpy()


@pytest.mark.usefixtures("fragments")
def test_deepseek_v4_mixes_fp4_and_fp8_and_becomes_fp8_exactly(tmp_path):
    expected = deepseek_v4(tmp_path / "v4", spread=14)
    np.testing.assert_array_equal(
        values(tmp_path / "v4")["layers.0.ffn.experts.0.w1.weight"], expected
    )
    checkpoint.convert(tmp_path / "v4", tmp_path / "fp8", dialect="fp8")
    assert_same_values(tmp_path / "fp8", tmp_path / "v4")
    assert (
        tensors_in(tmp_path / "fp8")["layers.0.ffn.experts.0.w1.weight"].dtype
        == torch.float8_e4m3fn
    )
    assert "expert_dtype" not in config_of(tmp_path / "fp8")
    deepseek_v4(tmp_path / "wide", spread=16)
    with pytest.raises(CheckpointError, match="lie too far apart"):
        checkpoint.convert(tmp_path / "wide", tmp_path / "none", dialect="fp8")


def test_transformers_loses_the_tensor_scales_of_experts(tmp_path):
    tiny.build("Qwen3MoeForCausalLM").save_pretrained(wide := tmp_path / "wide")
    with pytest.raises(CheckpointError, match="drops the tensor scales of experts"):
        checkpoint.quantize(wide, tmp_path / "out", scheme="nvfp4")
    checkpoint.quantize(wide, out := tmp_path / "out", scheme="nvfp4", force=True)
    checkpoint.dequantize(out, tmp_path / "plain")
    plain = models.load(tmp_path / "plain", dtype=torch.float32)
    with pytest.raises(AssertionError, match="experts"):
        models.assert_same_weights(models.load(out, dense=True), models.load(tmp_path / "plain"))
    torch.testing.assert_close(
        models.logits(fp8.torch.load(out)), models.logits(plain), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *((name, "nvfp4") for name in ("LlamaForCausalLM", "BertForMaskedLM")),
        *((name, "mxfp4") for name in ("LlamaForCausalLM", "Qwen3MoeForCausalLM")),
    ],
)
def test_transformers_loads_exactly_our_values(name, scheme, tmp_path):
    tiny.build(name).save_pretrained(tmp_path / "wide")
    summary = checkpoint.quantize(
        tmp_path / "wide", out := tmp_path / "out", scheme=scheme, rehearse=True
    )
    assert ("weights-only" in {w.code for w in summary.warnings}) == (scheme == "nvfp4")
    report = checkpoint.check(out)
    assert report.verdicts["transformers"] == "loads"
    assert not {f.code for f in report.findings} - {"unverified"}
    for key, x in values(out).items():
        original = tensors_in(tmp_path / "wide")[key].float().numpy()
        assert summary.errors[key] == pytest.approx(
            np.linalg.norm(x - original) / np.linalg.norm(original), rel=1e-4
        )
        assert torch.equal(torch.tensor(x).bfloat16().float(), torch.tensor(x))
    checkpoint.dequantize(out, tmp_path / "plain")
    models.assert_same_weights(models.load(out, dense=True), models.load(tmp_path / "plain"))
    assert models.logits(models.load(out)).isfinite().all()


@pytest.mark.parametrize("scheme", ["nvfp4", "channel", "block"])
def test_searched_scales_lower_the_error(scheme, tmp_path):
    errors = {}
    for scales in ("max", "search", None):
        errors[scales] = checkpoint.quantize(
            llama(), tmp_path / str(scales), scheme=scheme, scales=scales
        ).errors
    assert all(errors["search"][name] < error for name, error in errors["max"].items())
    assert errors[None] == errors["search" if scheme == "nvfp4" else "max"]


def test_comfyuis_layout(tmp_path):
    torch.manual_seed(0)
    save_file(
        {"a.weight": torch.randn(144, 80), "b.weight": torch.randn(10, 80)},
        source := tmp_path / "a.safetensors",
    )
    summary = checkpoint.quantize(source, out := tmp_path / "b.safetensors", scheme="nvfp4")
    assert "16x16" in summary.skipped["b.weight"]
    stored, ours = load_file(out), checkpoint.open(out)["a.weight"]
    assert json.loads(bytes(stored["a.comfy_quant"]))["format"] == "nvfp4"
    searched = replace(fp4.NVFP4, scale_rule="search")
    q = fp8.quantize(
        load_file(source)["a.weight"], searched, tensor_scale=stored["a.weight_scale_2"]
    )
    assert torch.equal(stored["a.weight"], q.data << 4 | q.data >> 4)
    assert stored["a.weight_scale"].shape == (256, 8)
    assert torch.equal(
        stored["a.weight_scale"].view(torch.uint8).ravel(), to_blocked(q.scale.view(torch.uint8))
    )
    np.testing.assert_array_equal(fp8.dequantize(ours), fp8.dequantize(q))
    checkpoint.dequantize(out, tmp_path / "c.safetensors", dtype="float32")
    assert torch.equal(load_file(tmp_path / "c.safetensors")["a.weight"], fp8.dequantize(q))


@pytest.mark.parametrize(
    ("name", "dialect", "rounds"),
    [
        ("modelopt-nvfp4", "compressed-tensors", True),
        ("modelopt-nvfp4", "comfyui", False),
        ("llmcompressor-nvfp4", "compressed-tensors", False),
        ("llmcompressor-nvfp4", "comfyui", True),
        ("modelopt-mxfp4", "compressed-tensors", False),
        ("llmcompressor-mxfp4", "fp8", False),
    ],
)
def test_convert(name, dialect, rounds, tmp_path):
    out = tmp_path / ("out.safetensors" if dialect == "comfyui" else "out")
    summary = checkpoint.convert(sample(name), out, dialect=dialect)
    assert ("tensor-scale-rounded" in {w.code for w in summary.warnings}) == rounds
    assert_same_values(out, sample(name), rtol=3e-7 * rounds)
    if dialect != "comfyui":
        assert models.logits(models.load(out)).isfinite().all()
    if "nvfp4" in name:
        theirs, ours = (
            float(
                next(x for n, x in checkpoint.open(f).items() if n.startswith(f"{K}.input"))[
                    ...
                ].sum()
            )
            for f in (sample(name), out)
        )
        assert ours == pytest.approx(1 / theirs if rounds else theirs, rel=1e-6)


def halve_the_tensor_scale(tensors):
    tensors[f"{K}.weight_global_scale"] /= 2


def shrink_a_scale(tensors):
    tensors[f"{K}.weight_scale"].view(torch.uint8)[0, :2] = torch.tensor([1, 126])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (halve_the_tensor_scale, "unshared-tensor-scale"),
        (shrink_a_scale, "vanishing-scale"),
        (lambda t: t.pop(f"{K}.weight_global_scale"), "missing-scale"),
        (lambda t: t[f"{K}.weight_global_scale"].zero_(), "zero-scale"),
        (
            lambda t: t.update({f"{K}.weight_scale": t[f"{K}.weight_scale"][:, :8].clone()}),
            "misshapen-scale",
        ),
    ],
)
def test_check_finds(change, code, tmp_path):
    folder = edited(sample("llmcompressor-nvfp4a16"), tmp_path / "model", change)
    assert code in {f.code for f in checkpoint.check(folder, loader="vllm").findings}
    if code.startswith(("mis", "zero")):
        with pytest.raises(CheckpointError):
            checkpoint.dequantize(folder, tmp_path / "out")


@pytest.mark.parametrize("scheme", [*fp4.UNSEARCHED, fp4.SEARCHED[2], fp8.Scheme()], ids=str)
def test_save_keeps_every_part(scheme, tmp_path):
    q = fp8.quantize(np.nan_to_num(fp4.hard(), posinf=1), scheme)
    checkpoint.save(path := tmp_path / "a.safetensors", {"w": q})
    found = checkpoint.open(path)["w"]
    assert (found.scheme, found.tensor_scale, found.data.tobytes()) == (
        scheme,
        q.tensor_scale,
        q.data.tobytes(),
    )
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["fp8kit"])["version"] == (
            1 if scheme == fp8.Scheme() else 2
        )
    checkpoint.dequantize(path, tmp_path / "b.safetensors", dtype="float32")
    np.testing.assert_array_equal(
        checkpoint.open(tmp_path / "b.safetensors")["w"], fp8.dequantize(q)
    )


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_evaluate_measures_what_is_written(scheme, tmp_path):
    done = command("quantize", llama(), tmp_path / "out", "--scheme", scheme)
    assert done.returncode == 0, done.stderr
    planned = fp8.torch.evaluate(llama(), schemes=scheme, tokens=64).schemes[scheme]
    written = fp8.torch.evaluate(llama(), against=tmp_path / "out", tokens=64).schemes["checkpoint"]
    assert planned.kl == pytest.approx(written.kl, rel=1e-3)
    assert not planned.obstacle


def test_convert_warns_of_tensor_scales_that_vllm_would_fuse(tmp_path):
    folder = edited(sample("llmcompressor-nvfp4a16"), tmp_path / "model", halve_the_tensor_scale)
    for dialect, out in (("compressed-tensors", "out"), ("comfyui", "out.safetensors")):
        codes = {
            w.code for w in checkpoint.convert(folder, tmp_path / out, dialect=dialect).warnings
        }
        assert ("unshared-tensor-scale" in codes) == (dialect != "comfyui")


@pytest.mark.parametrize(
    ("name", "scale", "value", "dialect"),
    [
        ("modelopt-nvfp4", "input_scale", 0, "compressed-tensors"),
        ("modelopt-nvfp4", "weight_scale_2", 1e-40, "compressed-tensors"),
        ("llmcompressor-nvfp4", "input_global_scale", 0, "comfyui"),
    ],
)
def test_convert_refuses_a_scale_that_it_cannot_invert(name, scale, value, dialect, tmp_path):
    folder = edited(sample(name), tmp_path / "model", lambda t: t[f"{K}.{scale}"].fill_(value))
    out = tmp_path / ("out.safetensors" if dialect == "comfyui" else "out")
    with pytest.raises(CheckpointError, match=f"{scale} has no reciprocal"):
        checkpoint.convert(folder, out, dialect=dialect)


def test_a_divisor_that_overflows_is_damage(tmp_path):
    folder = edited(
        sample("llmcompressor-nvfp4a16"),
        tmp_path / "model",
        lambda t: t[f"{K}.weight_global_scale"].fill_(1e-40),
    )
    assert "nonfinite-scale" in {f.code for f in checkpoint.check(folder).findings}
    with pytest.raises(CheckpointError, match="dividing by it gives Inf"):
        checkpoint.dequantize(folder, tmp_path / "out")


def test_a_refusal_of_mxfp4_names_both_ways_out(tmp_path):
    with pytest.raises(CheckpointError, match="'compressed-tensors'`, or use `dialect='fp8'"):
        checkpoint.convert(sample("modelopt-mxfp4"), tmp_path / "a.safetensors", dialect="comfyui")
