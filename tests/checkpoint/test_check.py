"""`check` finds each kind of fault, and only where there is one."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fp8kit import checkpoint

from support.checkpoints import config_of, edit_config, tensors_in, write_llama, write_model
from support.commands import command
from support.needs import shared

UP = "model.layers.0.mlp.up_proj"
WEIGHT, SCALE = f"{UP}.weight", f"{UP}.weight_scale"


def faults(path, **options):
    findings = checkpoint.check(path, **options).findings
    assert all(finding.cause and finding.remedy for finding in findings)
    return {(f.code, f.tensor) for f in findings if f.severity == "fault"}


def codes(path, **options):
    return {code for code, _ in faults(path, **options)}


@pytest.fixture
def good(tmp_path):
    checkpoint.quantize(write_llama(tmp_path / "source", layers=1), tmp_path / "good")
    assert checkpoint.check(tmp_path / "good").findings == ()
    return tmp_path / "good"


def poke(name, value, dtype=None):
    def change(tensors):
        tensor = tensors[name]
        (tensor.view(dtype) if dtype else tensor).view(-1)[-1] = value

    return change


@pytest.mark.parametrize(
    ("change", "code", "tensor"),
    [
        (lambda t: t.pop(SCALE), "missing-scale", WEIGHT),
        (lambda t: t.pop(WEIGHT), "orphaned-scale", SCALE),
        (lambda t: t.update({SCALE: t[SCALE].reshape(1, -1)}), "misshapen-scale", SCALE),
        (lambda t: t.update({SCALE: t[SCALE].int()}), "scale-type", SCALE),
        (lambda t: t.update({f"{SCALE}_inv": t[SCALE] * 2}), "ambiguous-scale", WEIGHT),
        (lambda t: t.update({f"{SCALE}_inv": t.pop(SCALE)}), "scale-name", f"{SCALE}_inv"),
        (poke(SCALE, 0), "zero-scale", SCALE),
        (poke(SCALE, -1), "negative-scale", SCALE),
        (poke(SCALE, float("inf")), "nonfinite-scale", SCALE),
        (poke(SCALE, float("nan")), "nonfinite-scale", SCALE),
        (poke(WEIGHT, 0x7F, torch.uint8), "nonfinite-weight", WEIGHT),
        (poke(WEIGHT, 0xFF, torch.uint8), "nonfinite-weight", WEIGHT),
        (poke("lm_head.weight", float("nan")), "nonfinite-weight", "lm_head.weight"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].view(torch.float8_e4m3fnuz)}), None, None),
    ],
)
def test_faults_in_tensors(good, tmp_path, change, code, tensor):
    tensors = tensors_in(good)
    change(tensors)
    bad = write_model(tmp_path / "bad", tensors, config_of(good), shards=2)
    if code:
        assert faults(bad) == {(code, tensor)}
    else:
        assert ("unsupported-format", WEIGHT) in faults(bad)


def test_wrong_skip_lists(good):
    edit_config(good, ignore=[])
    assert faults(good) == {("not-on-skip-list", "lm_head.weight")}
    edit_config(good, ignore=["lm_head", "re:.*up_proj"])
    assert faults(good) == {("wrongly-skipped", WEIGHT)}


def test_a_tied_head_must_be_listed(tmp_path):
    checkpoint.quantize(shared("checkpoints/llama-bf16"), tmp_path)
    assert config_of(tmp_path)["quantization_config"]["ignore"] == ["lm_head"]
    edit_config(tmp_path, ignore=[])
    assert faults(tmp_path) == {("not-on-skip-list", "lm_head.weight")}


def test_a_tied_head_may_be_skipped_though_it_has_no_tensor(tmp_path):
    checkpoint.quantize(shared("checkpoints/llama-bf16"), tmp_path, skip=["lm_head"])
    assert "lm_head.weight" not in tensors_in(tmp_path)
    assert faults(tmp_path) == set()


def test_a_config_without_a_model_type_fails(tmp_path):
    source = write_model(tmp_path / "source", {WEIGHT: torch.ones(8, 8)}, {"_class_name": "UNet"})
    checkpoint.quantize(source, tmp_path / "out", force=True)
    assert checkpoint.check(tmp_path / "out").verdicts["transformers"] == "fails"
    assert "no-model" in {finding.code for finding in checkpoint.check(tmp_path / "out").findings}


def test_scales_that_nothing_declares(good, tmp_path):
    save_file(tensors_in(good), tmp_path / "bare.safetensors")
    assert codes(tmp_path / "bare.safetensors", loader="comfyui") >= {"undeclared-scale"}
    assert codes(tmp_path / "bare.safetensors") == {"undeclared-scale"}


def test_an_index_that_lists_too_much(tmp_path):
    index = write_llama(tmp_path, shards=2) / "model.safetensors.index.json"
    content = json.loads(index.read_text())
    gone = "model.layers.0.mlp.up_proj.bias"
    content["weight_map"][gone] = content["weight_map"]["lm_head.weight"]
    index.write_text(json.dumps(content))
    assert faults(tmp_path) == {("missing-tensor", gone)}


@pytest.mark.parametrize(
    ("name", "anywhere", "transformers", "vllm"),
    [
        ("llama-bf16", None, None, None),
        ("llmcompressor-moe", None, None, None),
        *((f"modelopt-{s}", None, "unsupported-dialect", None) for s in ("tensor", "channel")),
        *((f"modelopt-{s}", None, "unsupported-dialect", None) for s in ("block", "mxfp8")),
        ("broken-embedding", *["not-linear"] * 3),
        ("broken-router", *["not-linear"] * 3),
        ("broken-scale-name", *["scale-name"] * 3),
        ("misloaded-block-192", *["ragged-block"] * 3),
    ],
)
def test_other_tools_files(name, anywhere, transformers, vllm):
    for loader, code in ((None, anywhere), ("transformers", transformers), ("vllm", vllm)):
        assert codes(shared(f"checkpoints/{name}"), loader=loader) == {code} - {None}


def test_vllms_own_limits(tmp_path):
    out = tmp_path / "out"
    checkpoint.quantize(write_llama(tmp_path / "in", layers=1), out, dialect="fp8", skip="o_proj")
    assert faults(out, loader="vllm") == set()
    # 256 rows split in two are whole blocks, and 384 are not.
    split = {f"model.layers.0.mlp.{x}_proj.weight" for x in ("gate", "up", "down")}
    assert faults(out, tensor_parallel=2) == {("tensor-parallel", name) for name in split}
    assert ("tensor-parallel", "config.json") in faults(out, tensor_parallel=3)
    with pytest.raises(ValueError, match="rules are vllm's"):
        checkpoint.check(out, loader="transformers", tensor_parallel=2)
    assert codes(out, loader="comfyui") == {"unsupported-dialect"}

    loose = ["lm_head", "o_proj"]
    edit_config(out, ignored_layers=loose, modules_to_not_convert=loose)
    assert codes(out, loader="transformers") == set()
    assert codes(out, loader="vllm") == {"not-on-skip-list"}


def test_half_of_a_fused_pair(good, tmp_path):
    tensors = tensors_in(good) | {WEIGHT: tensors_in(tmp_path / "source")[WEIGHT]}
    del tensors[SCALE]
    bad = write_model(tmp_path / "bad", tensors, config_of(good))
    edit_config(bad, ignore=["lm_head", UP])
    assert faults(bad, loader="transformers") == set()
    assert faults(bad, loader="vllm") == {("partly-fused", WEIGHT.replace("up_", "gate_"))}


def test_the_command(good):
    done = command("check", good)
    assert done.returncode == 0
    assert "Scaled: 7 x float8_e4m3fn, channel, bfloat16 scales" in done.stdout
    edit_config(good, ignore=[])
    done = command("check", good, "--json", "--loader", "transformers")
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["ok"]) == (1, 1, False)
    assert report["dialect"] == "compressed-tensors"
    assert report["sizes"]["float8_e4m3fn"] == 4 * 256 * 256 + 3 * 256 * 384
    assert [finding["tensor"] for finding in report["findings"]] == ["lm_head.weight"]


@pytest.mark.parametrize(
    "module", ["lm_head", "model.embed_tokens", "model.layers.0.self_attn.q_proj"]
)
def test_a_missing_weight_is_named(good, tmp_path, module):
    tensors = {name: tensor for name, tensor in tensors_in(good).items() if module not in name}
    report = checkpoint.check(write_model(tmp_path / "part", tensors, config_of(good)))
    common = [(f.code, f.tensor) for f in report.findings if f.loader is None]
    assert common == [("missing-weight", f"{module}.weight")]
    assert all(module in finding.tensor for finding in report.findings)
    assert "loads" not in report.verdicts.values()
