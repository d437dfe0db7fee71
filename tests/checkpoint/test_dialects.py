"""`open`, `dequantize` and `convert` on every dialect, as other tools write them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fp8kit
from fp8kit import checkpoint

from support import models
from support.checkpoints import (
    TOY,
    config_of,
    dequantized,
    edit_config,
    expanded,
    tensors_in,
    write_llama,
    write_model,
)
from support.commands import command
from support.needs import shared

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

CT = "compressed-tensors"
MODELOPT = [f"modelopt-{scheme}" for scheme in ("tensor", "channel", "block", "mxfp8")]
BROKEN = ["broken-embedding", "broken-router", "broken-scale-name", "misloaded-block-192"]

CODES = (torch.randn(192, 256, generator=torch.Generator().manual_seed(0)) * 50).clamp(-448, 448)
CODES = CODES.to(torch.float8_e4m3fn)
GRID, ONE = torch.tensor([[0.5, 2.0], [4.0, 0.125]]), torch.tensor(0.3)
BYTES = (torch.arange(192 * 8).reshape(192, 8) % 9 + 120).to(torch.uint8)
BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MARKER = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
LISTED = json.dumps({"format_version": "1.0", "layers": {"m": {"format": "float8_e4m3fn"}}})

# The quantization config, the tensors beside `m.weight`, the metadata, and the scales meant.
FORMS = {
    "DeepSeek": (BLOCK, {"m.weight_scale_inv": GRID}, None, GRID),
    "bfloat16 scales": (BLOCK, {"m.weight_scale_inv": GRID.bfloat16()}, None, GRID),
    "ue8m0": (BLOCK, {"m.scale": GRID.to(torch.float8_e8m0fnu)}, None, GRID),
    "ue8m0 bytes": (BLOCK, {"m.weight_scale_inv": (GRID.log2() + 127).byte()}, None, GRID),
    "Mistral": (BLOCK, {"m.qscale_weight": GRID}, None, GRID),
    "AutoFP8": ({"quant_method": "fp8"}, {"m.weight_scale": ONE}, None, ONE),
    "transformers": (BLOCK | {"weight_block_size": None}, {"m.weight_scale_inv": ONE}, None, ONE),
    "mxfp8": ({"quant_method": "mxfp8"}, {"m.weight_scale_inv": BYTES}, None, BYTES),
    "ComfyUI old": (None, {"m.scale_weight": ONE[None], "scaled_fp8": CODES[0, :0]}, None, ONE),
    "ComfyUI marker": (None, {"m.weight_scale": ONE, "m.comfy_quant": MARKER}, None, ONE),
    "ComfyUI metadata": (None, {"m.weight_scale": ONE}, {"_quantization_metadata": LISTED}, ONE),
}


@pytest.mark.parametrize(("config", "beside", "metadata", "scale"), FORMS.values(), ids=FORMS)
def test_every_way_to_store_a_scale(tmp_path, config, beside, metadata, scale):
    tensors = {"m.weight": CODES, "norm.scale": torch.ones(3), **beside}
    if config:
        source = write_model(tmp_path / "in", tensors, {"quantization_config": config}, shards=3)
    else:
        save_file(tensors, source := tmp_path / "in.safetensors", metadata)
    wanted = CODES.float() * expanded(scale, CODES.shape)
    opened = checkpoint.open(source)
    assert list(opened) == ["m.weight", "norm.scale"]
    assert np.array_equal(fp8kit.dequantize(opened["m.weight"]), wanted)
    checkpoint.dequantize(source, out := tmp_path / "out.safetensors", dtype="float16")
    assert tensors_in(out).keys() == {"m.weight", "norm.scale"}
    assert torch.equal(tensors_in(out)["m.weight"], wanted.half())
    assert checkpoint.check(out).dialect == "none"

    checkpoint.convert(source, tmp_path / "converted", dialect=CT, force=True)
    assert torch.equal(dequantized(tmp_path / "converted", torch.float32)["m.weight"], wanted)


def test_unscaled_fp8_has_scale_one(tmp_path):
    tensors = {"m.weight": CODES, "m.bias": CODES[0].float().to(torch.float8_e5m2)}
    save_file(tensors, source := tmp_path / "in.safetensors")
    assert checkpoint.open(source)["m.bias"].dtype.name == "float8_e5m2"
    checkpoint.dequantize(source, tmp_path / "plain.safetensors")
    checkpoint.convert(source, tmp_path / "marked.safetensors", dialect="comfyui")
    for out in ("plain.safetensors", "marked.safetensors"):
        found = dequantized(tmp_path / out)
        assert all(torch.equal(found[name], tensor.bfloat16()) for name, tensor in tensors.items())


def test_stacked_experts_are_dequantized(tmp_path):
    scales = torch.stack([GRID, GRID * 3])
    tensors = {
        "experts.down_proj": torch.stack([CODES, CODES]),
        "experts.down_proj_scale_inv": scales,
    }
    source = write_model(tmp_path / "in", tensors, {"quantization_config": BLOCK})
    checkpoint.dequantize(source, tmp_path / "out", dtype="float32")
    wanted = torch.stack([CODES.float() * expanded(scale, CODES.shape) for scale in scales])
    assert torch.equal(tensors_in(tmp_path / "out")["experts.down_proj"], wanted)
    assert "stacked-experts" in {f.code for f in checkpoint.check(source).findings}


@pytest.mark.parametrize("name", [*MODELOPT, "llmcompressor-moe", *BROKEN])
def test_other_tools_files_dequantize_and_then_load(tmp_path, name):
    source = shared(f"checkpoints/{name}")
    checkpoint.dequantize(source, tmp_path)
    found, wanted = tensors_in(tmp_path), dequantized(source)
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
    assert "quantization_config" not in config_of(tmp_path)
    assert not (tmp_path / "hf_quant_config.json").exists()
    assert models.logits(models.load(tmp_path)).isfinite().all()


@pytest.mark.parametrize("name", MODELOPT)
def test_open_gives_values_near_the_original(name):
    original = tensors_in(shared("checkpoints/llama-bf16"))
    opened = checkpoint.open(shared(f"checkpoints/{name}"))
    scaled = {key: value for key, value in opened.items() if isinstance(value, fp8kit.ScaledArray)}
    assert len(scaled) == 7
    for key, value in scaled.items():
        assert value.scheme == fp8kit.Scheme.of(name.removeprefix("modelopt-"))
        weight = original[key].float().numpy()
        assert np.linalg.norm(fp8kit.dequantize(value) - weight) < 0.03 * np.linalg.norm(weight)


def assert_converted(source, out, dialect):
    checkpoint.convert(source, out, dialect=dialect)
    before, after = dequantized(source, torch.float32), dequantized(out, torch.float32)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    report = checkpoint.check(out, loader="transformers")
    assert report.ok
    rounded = "rounded-scale" in {finding.code for finding in report.findings}
    models.assert_loads_exactly(out, torch.float32 if rounded else torch.bfloat16)


@pytest.mark.parametrize("dialect", [CT, "fp8"])
@pytest.mark.parametrize("name", [*MODELOPT, "broken-scale-name"])
def test_converted_files_load_in_transformers(tmp_path, name, dialect):
    source = shared(f"checkpoints/{name}")
    if (name, dialect) == ("modelopt-channel", "fp8"):
        with pytest.raises(checkpoint.CheckpointError, match=f"Instead, use `dialect='{CT}'`"):
            checkpoint.convert(source, tmp_path, dialect=dialect)
    else:
        assert not checkpoint.check(source, loader="transformers").ok
        assert_converted(source, tmp_path, dialect)


@pytest.mark.parametrize("dialect", [CT, "fp8"])
def test_autofp8_loads_only_once_converted(tmp_path, dialect):
    modelopt = shared("checkpoints/modelopt-tensor")
    settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    config = config_of(modelopt) | {"quantization_config": settings}
    source, out = write_model(tmp_path / "in", tensors_in(modelopt), config), tmp_path / "out"
    with pytest.raises(AssertionError):
        models.assert_loads_exactly(source)
    assert checkpoint.check(source, loader="vllm").ok
    assert not checkpoint.check(source, loader="transformers").ok
    assert_converted(source, out, dialect)
    up = "model.layers.0.mlp.up_proj"
    kept = tensors_in(out)[f"{up}.{'input' if dialect == CT else 'activation'}_scale"]
    assert kept.item() == tensors_in(source)[f"{up}.input_scale"].item()


def test_the_commands_through_every_dialect(tmp_path):
    write_llama(tmp_path / "0", shards=2)
    for line in (
        "quantize 0 1 --scheme tensor",
        "convert 1 2.safetensors --dialect comfyui",
        "convert 1 3 --dialect fp8",
        "dequantize 2.safetensors 4 --dtype float32",
        "dequantize 3 5 --dtype float32",
    ):
        done = command(*line.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    wanted = dequantized(tmp_path / "1", torch.float32)
    for found in (tensors_in(tmp_path / "4"), tensors_in(tmp_path / "5")):
        assert {tensor.dtype for tensor in found.values()} == {torch.float32}
        assert all(torch.equal(found[name], wanted[name].float()) for name in wanted)
    assert config_of(tmp_path / "5")["dtype"] == "float32"


def test_a_conversion_that_would_misload_is_refused(tmp_path):
    with pytest.raises(checkpoint.CheckpointError, match=r"mlp\.gate\.weight.*\(router\)"):
        checkpoint.convert(shared("checkpoints/broken-router"), tmp_path, dialect=CT)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight_block_size": [64, 64]}, r"needs \[3, 4\]"),
        ({"weight_block_size": [0, 128]}, "block size is not valid"),
        ({"modules_to_not_convert": "lm_head"}, "must be a list of names"),
        ({"modules_to_not_convert": ["("]}, "invalid pattern"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ is not one that"),
        ({"quant_method": CT, "transform_config": {"R1": {}}}, "rotated"),
        (
            {"quant_method": CT, "config_groups": {"g": {"weights": {"num_bits": 4}}}},
            "'num_bits': 4",
        ),
    ],
)
def test_values_are_never_guessed(tmp_path, change, cause):
    tensors = {"m.weight": CODES, "m.weight_scale_inv": GRID}
    edit_config(write_model(tmp_path / "in", tensors, {"quantization_config": BLOCK}), **change)
    with pytest.raises(checkpoint.CheckpointError, match=cause):
        checkpoint.open(tmp_path / "in")
    save_file(tensors, tmp_path / "alone.safetensors")
    with pytest.raises(checkpoint.CheckpointError, match=r"no config\.json says"):
        checkpoint.dequantize(tmp_path / "alone.safetensors", tmp_path / "out")


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("m.weight._data", "m.weight._scale"), ("m._weight_qdata", "m._weight_scale")],
)
def test_a_scale_under_a_foreign_name_is_not_taken_for_one(tmp_path, codes, scale):
    save_file({codes: CODES, scale: torch.tensor(0.1)}, source := tmp_path / "in.safetensors")
    with pytest.raises(checkpoint.CheckpointError, match=f"{scale}: it seems to scale {codes}"):
        checkpoint.dequantize(source, tmp_path / "out.safetensors")


def test_float16_never_clips_a_weight(tmp_path):
    def dequantize(value):
        source = write_model(
            tmp_path / f"{value}", {"m.weight": torch.full((2, 32), float(value))}, TOY
        )
        checkpoint.quantize(source, source / "fp8", scheme="mxfp8")
        return checkpoint.dequantize(source / "fp8", source / "back", dtype="float16").out

    assert (tensors_in(dequantize(65504))["m.weight"] == 65504).all()
    with pytest.raises(checkpoint.CheckpointError, match=r"m\.weight reaches 73728.*bfloat16"):
        dequantize(73728)
