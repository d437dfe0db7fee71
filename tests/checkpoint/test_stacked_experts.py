"""Stacks of experts are quantized where transformers takes them, and otherwise warned of."""

import pytest
import torch

from fp8kit import checkpoint

from support import real_loads, tiny
from support.checkpoints import config_of, tensors_in, write_model

UNTAKEN = ["GptOssForCausalLM", "Gemma4ForCausalLM"]
STACKS = ("experts.gate_up_proj", "experts.down_proj")


def saved(name, folder):
    model = tiny.build(name)
    model.save_pretrained(folder, save_original_format=False)
    return type(model)


@pytest.mark.parametrize(
    "name",
    [
        "Llama4ForCausalLM",
        "Llama4ForConditionalGeneration",
        "Qwen3MoeForCausalLM",
        "MiniCPM5MoeForCausalLM",
    ],
)
def test_stacks_are_quantized_and_come_back(name, tmp_path):
    source, out, plain = (tmp_path / each for each in ("source", "out", "plain"))
    kind = saved(name, source)
    assert any(tensor.endswith(STACKS) for tensor in tensors_in(source))
    checkpoint.quantize(source, out)
    experts = [t for tensor, t in tensors_in(out).items() if ".experts." in tensor]
    assert {t.dtype for t in experts if t.shape[-1] > 1} == {torch.float8_e4m3fn}
    reference = real_loads.write_reference(source, out, tmp_path / "reference")
    real_loads.assert_loads_like(kind, out, reference)
    checkpoint.dequantize(out, plain)
    real_loads.assert_loads_like(kind, plain, reference)
    exact = real_loads.write_reference(source, out, tmp_path / "exact", torch.float32)
    real_loads.assert_fp8kit_runs(kind, out, exact)


@pytest.mark.parametrize("name", UNTAKEN)
def test_stacks_that_stay_wide_are_warned_of(name, tmp_path):
    saved(name, tmp_path / "source")
    summary = checkpoint.quantize(tmp_path / "source", tmp_path / "out", dry_run=True)
    (warning,) = [finding for finding in summary.warnings if finding.code == "mostly-wide"]
    assert "fused experts" in warning.cause


def in_fp8(weight, dialect):
    """Codes and scales for a matrix or a stack, by what follows the weight's name."""
    *experts, rows, columns = weight.shape
    if dialect == "fp8":
        ending, scale = "_scale_inv", torch.ones(*experts, rows // 128, columns // 128)
    else:
        ending, scale = "_scale", torch.ones(*experts, rows, 1, dtype=weight.dtype)
    return {"": (weight * 1024).to(torch.float8_e4m3fn).contiguous(), ending: scale / 1024}


@pytest.mark.parametrize("form", ["stacked", "apart"])
@pytest.mark.parametrize("dialect", ["compressed-tensors", "fp8"])
@pytest.mark.parametrize("name", UNTAKEN)
def test_transformers_has_no_form_for_those(name, dialect, form, tmp_path):
    """Once this fails, transformers has learnt one, and `quantize` should write it."""
    kind, out = saved(name, tmp_path / "source"), tmp_path / "out"
    checkpoint.quantize(tmp_path / "source", out, dialect=dialect, force=True)
    tensors, config = tensors_in(out), config_of(out)
    for stack in [tensor for tensor in tensors if tensor.endswith(STACKS)]:
        weights = {stack: tensors.pop(stack)}
        if form == "apart":
            experts, _, leaf = stack.rpartition(".")
            members = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            rows_first = weights[stack].mT if name.startswith("GptOss") else weights[stack]
            weights = {
                f"{experts}.{number}.{member}.weight": matrix
                for number, whole in enumerate(rows_first)
                for member, matrix in zip(members, whole.chunk(len(members)), strict=True)
            }
        for key, weight in weights.items():
            tensors |= {key + end: part for end, part in in_fp8(weight, dialect).items()}
    for key, entries in config["quantization_config"].items():
        if key in ("ignore", "modules_to_not_convert", "ignored_layers"):
            entries[:] = [entry for entry in entries if "experts" not in entry]
    folder = write_model(tmp_path / "by hand", tensors, config)
    _, at_random, dropped = real_loads.load(kind, folder)
    if form == "apart":
        assert any(tensor.endswith(STACKS) for tensor in at_random)
    else:
        assert any("experts" in tensor and "_scale" in tensor for tensor in dropped)
    assert checkpoint.check(folder, loader="transformers").verdicts == {"transformers": "fails"}
