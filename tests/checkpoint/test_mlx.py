"""MLX's checkpoints, quantized and decoded by MLX itself."""

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit import checkpoint

from support import models, packed
from support.checkpoints import config_of
from support.packed import MIXTURE, assert_equal, dequantized

mx = pytest.importorskip("mlx.core")

MODES = {"mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8), "affine": (64, 4)}
KEYS = ("quantization", "quantization_config")
DOWN = "model.layers.0.mlp.down_proj"


def settings_of(mode):
    return {"mode": mode, **dict(zip(("group_size", "bits"), MODES[mode], strict=True))}


def by_mlx(weight, mode, **options):
    """A matrix's tensors, and its values."""
    parts = mx.quantize(mx.array(weight.float().numpy()), mode=mode, **options)
    values = mx.dequantize(*parts, mode=mode, dtype=mx.float32, **options)
    *parts, values = (torch.from_numpy(np.array(x)) for x in (*parts, values))
    return dict(zip(("weight", "scales", "biases"), parts, strict=False)), values


def write(folder, tensors, config, settings):
    return packed.write(folder, tensors, config | dict.fromkeys(KEYS, settings))


def llama(folder, mode, modes=None, listed=True):
    """As in mlx-lm, the embedding and the head are quantized too."""
    wanted, config = packed.stored(packed.tiny_model("llama"), folder / "wide")
    tensors, modes = dict(wanted), modes or {}
    for name in [name for name, tensor in wanted.items() if tensor.ndim == 2]:
        module = name.removesuffix(".weight")
        parts, wanted[name] = by_mlx(wanted[name], modes.get(module, mode))
        tensors |= {f"{module}.{end}": part for end, part in parts.items()}
    own = {module: settings_of(each) for module, each in modes.items() if listed}
    return write(folder / "in", tensors, config, settings_of(mode) | own), wanted


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_verb_has_mlxs_values(mode, tmp_path):
    source, wanted = llama(tmp_path, mode)
    opened = checkpoint.open(source)[f"{DOWN}.weight"]
    assert opened.scheme == fp8.Scheme.of(mode)
    assert np.array_equal(fp8.dequantize(opened), wanted[f"{DOWN}.weight"])
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)
    theirs = models.logits(models.load(tmp_path / "plain", dtype=torch.float32))
    ours = models.logits(fp8.torch.load(source, dtype="float32"))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    report = checkpoint.check(source)
    assert (report.dialect, report.findings) == ("mlx", ())
    assert checkpoint.check(source, loader="transformers").verdicts == {"transformers": "fails"}

    converted = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    assert_equal(dequantized(converted, tmp_path / "plain2"), wanted)
    again = checkpoint.quantize(source, tmp_path / "again", scheme="channel").out
    for out in (converted, again):
        assert (models.logits(models.load(out)) - theirs).norm() < 0.1 * theirs.norm()
    assert not any(
        "quantization" in config_of(out) for out in (converted, again, tmp_path / "plain")
    )


@pytest.mark.parametrize("listed", [True, False])
def test_a_layer_may_have_its_own_mode(listed, tmp_path):
    source, wanted = llama(tmp_path, "mxfp4", {DOWN: "mxfp8", "lm_head": "nvfp4"}, listed)
    assert_equal(dequantized(source, tmp_path / "plain"), wanted)


@pytest.mark.parametrize("bits", [3, 4, 6, 8])
def test_an_integer_router_is_read_as_wide(bits, tmp_path):
    wanted, config = packed.stored(packed.tiny_model("qwen3_moe", **MIXTURE), tmp_path / "wide")
    tensors, router = dict(wanted), "model.layers.0.mlp.gate"
    own = {"bits": bits, "group_size": 32}  # mlx-lm names no mode for a router
    for module in [router, *(n.removesuffix(".weight") for n in wanted if "_proj." in n)]:
        mode, options = ("affine", own) if module == router else ("mxfp4", {})
        parts, wanted[f"{module}.weight"] = by_mlx(wanted[f"{module}.weight"], mode, **options)
        tensors |= {f"{module}.{end}": part for end, part in parts.items()}
    source = write(tmp_path / "in", tensors, config, settings_of("mxfp4") | {router: own})
    found = dequantized(source, tmp_path / "plain")
    # MLX may fuse the product with the sum, and so round once less.
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-8, check_dtype=False)
    assert np.array_equal(checkpoint.open(source)[f"{router}.weight"], found[f"{router}.weight"])
    theirs = models.logits(models.load(tmp_path / "plain", dtype=torch.float32))
    ours = models.logits(fp8.torch.load(source, dtype="float32"))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert checkpoint.check(source).findings == ()
    converted = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    assert_equal(dequantized(converted, tmp_path / "plain2"), found)


def test_a_model_that_mlx_may_rearrange_is_only_opened(tmp_path):
    wanted, config = packed.stored(packed.tiny_model("mamba"), tmp_path / "wide")
    tensors = {n: t.mT if n.endswith("conv1d.weight") else t for n, t in wanted.items()}
    module = "backbone.layers.0.mixer.out_proj"
    parts, values = by_mlx(wanted[f"{module}.weight"], "mxfp4")
    tensors |= {f"{module}.{end}": part for end, part in parts.items()}
    source, out = write(tmp_path / "in", tensors, config, settings_of("mxfp4")), tmp_path / "out"
    for verb in (
        lambda: checkpoint.dequantize(source, out),
        lambda: checkpoint.convert(source, out, dialect="compressed-tensors"),
        lambda: checkpoint.quantize(source, out, scheme="channel"),
        lambda: fp8.torch.load(source),
    ):
        with pytest.raises(checkpoint.CheckpointError, match=r"rearranges.*'mamba'"):
            verb()
    assert np.array_equal(fp8.dequantize(checkpoint.open(source)[f"{module}.weight"]), values)
    checkpoint.dequantize(source, out, force=True)
    with pytest.raises(RuntimeError, match="mismatch"):
        models.load(out)


def test_a_model_of_integers_is_refused(tmp_path):
    parts, _ = by_mlx(torch.randn(32, 64), "affine")
    tensors = {f"{DOWN}.{end}": part for end, part in parts.items()}
    settings = settings_of("affine") | {DOWN: settings_of("affine")}
    with pytest.raises(checkpoint.CheckpointError, match="in MLX's mode 'affine'"):
        checkpoint.open(write(tmp_path, tensors, {"model_type": "llama"}, settings))


def test_an_integer_layer_without_an_entry_is_refused_by_name(tmp_path):
    source, _ = llama(tmp_path, "mxfp4", {DOWN: "affine"}, listed=False)
    with pytest.raises(checkpoint.CheckpointError, match=f"{DOWN} is in MLX's mode 'affine'"):
        checkpoint.open(source)
    assert checkpoint.check(source).ok


def test_a_model_whose_norms_mlx_shifts_is_refused(tmp_path):
    parts, _ = by_mlx(torch.ones(32, 32), "mxfp4")
    tensors = {f"{DOWN}.{end}": part for end, part in parts.items()}
    source = write(tmp_path, tensors, {"model_type": "qwen3_next"}, settings_of("mxfp4"))
    with pytest.raises(checkpoint.CheckpointError, match="alters the values"):
        checkpoint.open(source)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_experts_get_their_own_names_and_tensor_scales(model_type, tmp_path):
    wanted, config = packed.stored(packed.tiny_model(model_type, **MIXTURE), tmp_path / "wide")
    tensors = {name: tensor for name, tensor in wanted.items() if ".experts." not in name}
    for first in [name for name in wanted if ".experts.0." in name]:
        experts = []
        for number in range(4):
            name = first.replace(".experts.0.", f".experts.{number}.")
            weight = wanted[name].float() * (number + 1)
            top = weight.abs().max()
            parts, wanted[name] = by_mlx(weight, "nvfp4", global_scale=mx.array(top.item()))
            experts.append(parts | {"global_scale": top})
        parent, leaf = first.removesuffix(".weight").split(".experts.0.")
        leaf = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(leaf, leaf)
        for end in experts[0]:
            tensors[f"{parent}.switch_mlp.{leaf}.{end}"] = torch.stack([e[end] for e in experts])
    source = write(tmp_path / "in", tensors, config, settings_of("nvfp4"))
    found = dequantized(source, tmp_path / "plain")
    torch.testing.assert_close(found, wanted, rtol=3e-7, atol=0, check_dtype=False)
    theirs = models.logits(models.load(tmp_path / "plain", dtype=torch.float32))
    ours = models.logits(fp8.torch.load(source, dtype="float32"))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert checkpoint.check(source).findings == ()
