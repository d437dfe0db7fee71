"""`quantize` on a source that is quantized already."""

import tracemalloc

import numpy as np
import pytest
import torch

import fp8kit as fp8
import fp8kit.torch
from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._files import tiles
from fp8kit.checkpoint._planning import prepare

from support import tiny
from support.checkpoints import (
    bytes_in,
    config_of,
    dequantized,
    llama_tensors,
    tensors_in,
    write_llama,
    write_model,
)
from support.models import assert_transformers_has_its_values, write_static

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), shards=2)


def values_in(folder):
    stored = checkpoint.open(folder)
    return {n: fp8.dequantize(x) for n, x in stored.items() if isinstance(x, fp8.ScaledArray)}


@pytest.mark.parametrize(
    ("dialect", "old", "new"),
    [
        ("fp8", "block", "nvfp4"),
        ("fp8", "tensor", "mxfp4"),
        ("compressed-tensors", "channel", "mxfp8"),
        ("compressed-tensors", "mxfp8", "nvfp4"),
    ],
)
def test_the_result_is_that_of_the_exact_values(llama, dialect, old, new, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "USUAL", 256 * 50)  # so that tiles start inside the source's blocks
    checkpoint.quantize(llama, source := tmp_path / "source", scheme=old, dialect=dialect)
    plain = write_model(tmp_path / "plain", dequantized(source, torch.float32), config_of(llama))
    checkpoint.quantize(plain, tmp_path / "expected", scheme=new)
    checkpoint.quantize(source, tmp_path / "found", scheme=new)
    assert bytes_in(tmp_path / "found") == bytes_in(tmp_path / "expected")
    assert config_of(tmp_path / "found")["quantization_config"]["quant_method"] != "fp8"


def test_experts_go_to_fp4_beside_untouched_attention(tmp_path):
    tiny.build("Qwen3MoeForCausalLM").save_pretrained(tmp_path / "wide")
    checkpoint.quantize(tmp_path / "wide", source := tmp_path / "source", dialect="fp8")
    summary = checkpoint.quantize(source, tmp_path / "mix", scheme={"experts": "mxfp4"})
    assert set(summary.schemes.values()) == {"block", "mxfp4"}
    before, after = bytes_in(source), bytes_in(tmp_path / "mix")
    for name in (name for name in before if "experts" not in name):
        assert after[name.removesuffix("_inv")] == before[name]
    assert all("experts" in name for name in summary.errors)
    assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")


def test_other_layers_stay_as_they_are_stored(llama, tmp_path):
    """That holds for wide layers, a quantized head, static input scales and the cache's scales."""
    prepared = prepare(
        llama, source := tmp_path / "source", activations="static", skip="o_proj", include="lm_head"
    )
    plan = prepared.plan.with_layers(lambda x: x._replace(inputs=x.inputs._replace(scale=0.25)))
    cache = {f"model.layers.{n}.self_attn.{x}_scale": 0.5 for n in (0, 1) for x in "kv"}
    prepared.revised(plan.with_cache(cache)).write()
    checkpoint.quantize(source, tmp_path / "mix", scheme={"mlp": "nvfp4"})
    before, after = bytes_in(source), bytes_in(tmp_path / "mix")
    assert {n: x for n, x in after.items() if "mlp" not in n} == {
        n: x for n, x in before.items() if "mlp" not in n
    }
    assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")

    summary = checkpoint.quantize(source, tmp_path / "all", scheme="mxfp8", skip="down_proj")
    assert summary.schemes["lm_head.weight"] == "channel"
    assert summary.schemes["model.layers.0.self_attn.o_proj.weight"] == "mxfp8"
    name = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(tensors_in(tmp_path / "all")[name], dequantized(source)[name])

    checkpoint.quantize(source, tmp_path / "bare", scheme="channel", weights_only=True)
    assert not any("input_scale" in name for name in tensors_in(tmp_path / "bare"))


def test_mxfp4_becomes_nvfp4_without_loss(llama, tmp_path):
    tensors = llama_tensors()
    tensors[f"{UP}.weight"][:12] *= 2.0 ** -torch.arange(12)[:, None]
    tensors[f"{UP}.weight"][12] = 0
    tensors[f"{UP}.weight"][13] *= 2.0**-16  # which is beyond the range of NVFP4's scales
    wide = write_model(tmp_path / "wide", tensors, config_of(llama))
    checkpoint.quantize(wide, source := tmp_path / "source", scheme="mxfp4")
    summary = checkpoint.quantize(source, tmp_path / "nv", scheme="nvfp4")
    before, after = values_in(source), values_in(tmp_path / "nv")
    assert [name for name, error in summary.errors.items() if error] == [f"{UP}.weight"]
    assert summary.errors[f"{UP}.weight"] < 1e-6
    before[f"{UP}.weight"][13] = after[f"{UP}.weight"][13]
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert not checkpoint.check(tmp_path / "nv").findings
    assert_transformers_has_its_values(tmp_path / "nv", tmp_path / "plain")


def test_fused_layers_come_to_share_a_tensor_scale(llama, tmp_path):
    checkpoint.quantize(llama, file := tmp_path / "own.safetensors", scheme="nvfp4")
    checkpoint.quantize(file, again := tmp_path / "again.safetensors", scheme="nvfp4")
    assert bytes_in(again) == bytes_in(file)
    prepared = prepare(llama, source := tmp_path / "source", scheme="nvfp4")
    prepared.revised(prepared.plan.with_layers(lambda x: x._replace(peers=(x.weight,)))).write()
    assert checkpoint.check(source).verdicts["vllm"] == "fails"
    checkpoint.quantize(source, tmp_path / "mended", scheme="nvfp4")
    assert checkpoint.check(tmp_path / "mended").verdicts["vllm"] == "loads"


def test_memory_does_not_grow_with_a_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "USUAL", 1 << 14)
    weight = fp8.quantize(np.ones((4096, 1024), np.float32), "channel")
    checkpoint.save(source := tmp_path / "a.safetensors", {"fc.weight": weight})
    checkpoint.quantize(source, tmp_path / "b.safetensors", scheme="tensor", dry_run=True)
    tracemalloc.start()
    checkpoint.quantize(source, tmp_path / "b.safetensors", scheme="tensor")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes


def test_refusals(llama, tmp_path):
    checkpoint.quantize(llama, source := tmp_path / "source", skip="o_proj")
    with pytest.raises(CheckpointError, match=r"already quantized.*name a `scheme`"):
        checkpoint.quantize(source, tmp_path / "out")
    with pytest.raises(CheckpointError, match=r"already quantized.*name its original"):
        fp8kit.torch.evaluate(source)
    with pytest.raises(CheckpointError, match=r"needs a `scheme`.*no channel scales"):
        checkpoint.quantize(source, tmp_path / "out", scheme={"mlp": "block"}, dialect="fp8")
    stack = fp8.quantize(np.ones((2, 4, 32), np.float32), "tensor")
    checkpoint.save(file := tmp_path / "stack.safetensors", {"experts.up": stack})
    with pytest.raises(
        CheckpointError, match=r"experts.up is quantized.*`fp8kit dequantize` first"
    ):
        checkpoint.quantize(file, tmp_path / "out.safetensors", scheme="tensor")


def test_naming_nvfp4_keeps_its_static_inputs_unless_they_are_to_be_wide(llama, tmp_path):
    write_static(llama, source := tmp_path / "source", scheme="nvfp4")
    summary = checkpoint.quantize(source, tmp_path / "same", scheme="nvfp4")
    assert bytes_in(tmp_path / "same") == bytes_in(source)
    assert config_of(tmp_path / "same") == config_of(source)
    assert not summary.warnings

    checkpoint.quantize(llama, tmp_path / "expected", scheme="nvfp4")
    checkpoint.quantize(source, tmp_path / "bare", weights_only=True)
    assert bytes_in(tmp_path / "bare") == bytes_in(tmp_path / "expected")
