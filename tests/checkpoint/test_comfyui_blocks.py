"""ComfyUI's MXFP8 and NVFP4, whose scales are swizzled, and its list of layers in the header."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.utils import to_blocked

import fp8kit as fp8
from fp8kit import checkpoint

from support import packed

M, PREFIX = "double_blocks.0.img_mlp.0", "model.diffusion_model."


def wide_file(folder, shape=(160, 96)):
    """Each block has its own magnitude, and neither axis of the scales fills its tiles."""
    torch.manual_seed(0)
    sizes = 2.0 ** torch.randint(-8, 0, (shape[0], shape[1] // 32)).repeat_interleave(32, 1)
    tensors = {f"{M}.weight": torch.randn(shape) * sizes, "odd.weight": torch.ones(48, 64)}
    save_file(tensors, path := folder / "wide.safetensors")
    return path, tensors[f"{M}.weight"]


def test_mxfp8_is_written_with_swizzled_scales_and_read_back(tmp_path):
    source, weight = wide_file(tmp_path)
    out = checkpoint.quantize(source, tmp_path / "out.safetensors", scheme="mxfp8").out
    found, wanted = load_file(out), fp8.quantize(weight, "mxfp8")
    assert json.loads(bytes(found[f"{M}.comfy_quant"]))["format"] == "mxfp8"
    assert torch.equal(found[f"{M}.weight"].float(), wanted.data.float())
    scales = to_blocked(wanted.scale.view(torch.uint8)).view(256, 4)
    assert torch.equal(found[f"{M}.weight_scale"], scales)
    assert found["odd.weight"].dtype == torch.float32
    assert checkpoint.check(out).verdicts == {"comfyui": "unverified"}
    values = fp8.dequantize(wanted)
    assert np.array_equal(fp8.dequantize(checkpoint.open(out)[f"{M}.weight"]), values)
    again = checkpoint.convert(out, tmp_path / "again.safetensors", dialect="comfyui").out
    plain = checkpoint.dequantize(again, tmp_path / "plain.safetensors", dtype="float32").out
    assert torch.equal(load_file(plain)[f"{M}.weight"], values)
    smaller = checkpoint.quantize(out, tmp_path / "nvfp4.safetensors", scheme="nvfp4").out
    error = fp8.dequantize(checkpoint.open(smaller)[f"{M}.weight"]) - values.numpy()
    assert np.linalg.norm(error) < 0.1 * values.norm()


def test_mxfp8_that_comfyui_would_pad_is_not_converted(tmp_path):
    weight = fp8.quantize(torch.ones(48, 64), "mxfp8")
    checkpoint.save(path := tmp_path / "own.safetensors", {f"{M}.weight": weight})
    with pytest.raises(checkpoint.CheckpointError, match="whole blocks of 32x32"):
        checkpoint.convert(path, tmp_path / "out.safetensors", dialect="comfyui")


def listed_in_the_header(folder, prefixes):
    weight = packed.nvfp4(128, 64)
    parts = {
        "weight": weight.codes << 4 | weight.codes >> 4,
        "weight_scale": to_blocked(weight.scales).view(128, 4),
        "weight_scale_2": torch.tensor(0.25),
    }
    tensors = {f"{p}{M}.{end}": part.clone() for p in prefixes for end, part in parts.items()}
    header = {"_quantization_metadata": json.dumps({"layers": {M: {"format": "nvfp4"}}})}
    save_file(tensors, path := folder / "in.safetensors", header)
    return path, weight.values / 4


@pytest.mark.parametrize("prefix", ["", PREFIX, "net."])
def test_the_header_may_list_layers_without_their_prefix(prefix, tmp_path):
    path, values = listed_in_the_header(tmp_path, [prefix])
    out = checkpoint.convert(path, tmp_path / "out.safetensors", dialect="comfyui").out
    for each in (path, out):
        assert np.array_equal(fp8.dequantize(checkpoint.open(each)[f"{prefix}{M}.weight"]), values)
        assert checkpoint.check(each).verdicts == {"comfyui": "unverified"}


def test_a_prefix_is_not_guessed(tmp_path):
    path, _ = listed_in_the_header(tmp_path, [PREFIX, "ema."])
    with pytest.raises(checkpoint.CheckpointError, match="could be any of"):
        checkpoint.open(path)
    assert checkpoint.check(path).verdicts == {"comfyui": "unverified"}


@pytest.mark.slow
def test_mxfp8_agrees_with_comfy_kitchen(tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen")
    source, weight = wide_file(tmp_path)
    out = checkpoint.quantize(source, tmp_path / "out.safetensors", scheme="mxfp8").out
    tensors = load_file(out)
    ours = tensors[f"{M}.weight"], tensors[f"{M}.weight_scale"].view(torch.float8_e8m0fnu)
    theirs = kitchen.quantize_mxfp8(weight[:150, :90].contiguous(), pad_32x=True)
    for codes, scales in (ours, theirs):
        save_file(tensors | {f"{M}.weight": codes, f"{M}.weight_scale": scales}, source)
        found = fp8.dequantize(checkpoint.open(source)[f"{M}.weight"])
        assert np.array_equal(found, kitchen.dequantize_mxfp8(codes, scales, torch.float32))
