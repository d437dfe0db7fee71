"""torchao's NVFP4, MXFP4 and MXFP8, written and decoded by torchao itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

import fp8kit as fp8
from fp8kit import checkpoint

from support import models, packed
from support.checkpoints import config_of

WHOLE = torch.tensor(2.0**-12)
FORMS = {
    "nvfp4": lambda x, **k: NVFP4Tensor.to_nvfp4(x, per_tensor_scale=WHOLE, **k),
    "nvfp4 without a tensor scale": NVFP4Tensor.to_nvfp4,
    "mxfp4": lambda x, **k: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, **k),
    "mxfp8": lambda x, **k: MXTensor.to_mx(x, torch.float8_e4m3fn, **k),
}
UP = "model.layers.0.mlp.up_proj.weight"


def llama(folder, quantize):
    """A checkpoint whose scales need padding if they are swizzled, and its values."""
    wanted, config = packed.stored(
        packed.tiny_model("llama", intermediate_size=160), folder / "wide"
    )
    weights = {name: quantize(x) for name, x in wanted.items() if ".mlp." in name}
    tensors, metadata = flatten_tensor_state_dict(wanted | weights)
    (source := folder / "in").mkdir()
    save_file(
        {n: t.clone() for n, t in tensors.items()},
        source / "model.safetensors",
        metadata | {"format": "pt"},
    )
    config |= {"quantization_config": {"quant_method": "torchao"}}
    (source / "config.json").write_text(json.dumps(config))
    return source, wanted | {name: x.dequantize(torch.float32) for name, x in weights.items()}


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_verb_has_torchaos_values(form, swizzled, tmp_path):
    source, wanted = llama(tmp_path, lambda x: FORMS[form](x, is_swizzled_scales=swizzled))
    assert np.array_equal(fp8.dequantize(checkpoint.open(source)[UP]), wanted[UP])
    packed.assert_equal(packed.dequantized(source, tmp_path / "plain"), wanted)
    theirs = models.logits(models.load(tmp_path / "plain", dtype=torch.float32))
    ours = models.logits(fp8.torch.load(source, dtype="float32"))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    report = checkpoint.check(source)
    assert report.ok
    assert set(report.verdicts.values()) == {"unverified"}
    converted = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    packed.assert_equal(packed.dequantized(converted, tmp_path / "plain2"), wanted)
    again = checkpoint.quantize(source, tmp_path / "again", scheme="channel").out
    assert (models.logits(models.load(again)) - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize(
    ("form", "options", "dynamic"),
    [
        ("mxfp4", {"act_quant_kwargs": QuantizeTensorToMXKwargs(torch.float4_e2m1fn_x2)}, True),
        (
            "nvfp4",
            {"act_quant_kwargs": QuantizeTensorToNVFP4Kwargs(), "act_per_tensor_scale": WHOLE},
            "local",
        ),
    ],
)
def test_quantized_inputs_stay_declared(form, options, dynamic, tmp_path):
    source, _ = llama(tmp_path, lambda x: FORMS[form](x, **options))
    out = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    (group,) = config_of(out)["quantization_config"]["config_groups"].values()
    inputs = group["input_activations"]
    assert (inputs["num_bits"], inputs["dynamic"]) == (4, dynamic)


def test_another_mx_format_is_refused_by_name(tmp_path):
    source, _ = llama(tmp_path, lambda x: MXTensor.to_mx(x, torch.float8_e5m2))
    with pytest.raises(checkpoint.CheckpointError, match="is a MXTensor"):
        checkpoint.open(source)
    assert checkpoint.check(source).ok
