"""Loads a quantized tiny model for real, beside a plain model that has its dequantized weights."""

from unittest import mock

import torch
from compressed_tensors.quantization import disable_quantization, enable_quantization
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fp8kit.torch

from support import tiny
from support.checkpoints import config_of, dequantized, expanded, tensors_in, write_model

E4M3_ERROR = 2**-4  # rounding to three bits of mantissa changes a number by no more than this share
BFLOAT16_ERROR = 0.02  # between two orders of the same arithmetic
UNRELATED = 2**0.5  # the `distance` between independent outputs


def distance(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def write_reference(source, quantized, folder, dtype=torch.bfloat16):
    """The source, with the values that a reading without fp8kit finds in the quantized files."""
    original, found = tensors_in(source), dequantized(quantized, dtype)
    weights = {
        name: found.pop(name) if name in found else _stacked(name, tensor, found)
        for name, tensor in original.items()
    }
    assert not found
    changed = [name for name in weights if not torch.equal(weights[name], original[name])]
    assert changed
    assert max(distance(weights[name], original[name]) for name in changed) < E4M3_ERROR
    return write_model(folder, weights, config_of(source))


def _stacked(name, original, matrices):
    """Takes the matrices of a stack's experts out of `matrices`, and joins them like `original`."""
    experts, _, leaf = name.rpartition(".")
    members = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    stack = torch.stack(
        [
            torch.cat([matrices.pop(f"{experts}.{number}.{member}.weight") for member in members])
            for number in range(len(original))
        ]
    )
    ways = [way for way in (stack, stack.mT.contiguous()) if way.shape == original.shape]
    return min(ways, key=lambda way: distance(way, original))


def load(kind, folder, **options):
    """The model, and the names of the tensors that it lacked or had no use for."""
    torch.manual_seed(0)  # for the weights that a class leaves at random without a word
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["mismatched_keys"]
    return model, set(report["missing_keys"]), set(report["unexpected_keys"])


@torch.no_grad()
def output(model, inputs):
    torch.manual_seed(0)  # some models draw random numbers even in evaluation mode
    result = model(**inputs)
    values = result.values() if isinstance(result, dict) else [result]
    tensors = [v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]
    return max(tensors, key=torch.numel)


def generated(model):
    """The logits of the first of two new tokens."""
    inputs = tiny.inputs(model)
    inputs.pop("decoder_input_ids", None)
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    return model.generate(**inputs, max_new_tokens=2, **options).logits[0]


def assert_loads_like(kind, quantized, reference, *, generate=False):
    """Loaded as a user would load it, the model has the reference's weights and outputs.

    Returns the reference's model.
    """
    expected, absent, unused = load(kind, reference)
    model, missing, unexpected = load(kind, quantized)
    assert missing <= absent
    assert {name.removesuffix("_inv").removesuffix("_scale") for name in unexpected} <= unused
    weights, inputs = expected.state_dict(), tiny.inputs(expected)
    model.load_state_dict({name: weights[name] for name in absent}, strict=False)

    # compressed-tensors multiplies the scales in at the first call, so it matters which is first.
    model.apply(disable_quantization)  # of the activations, until the comparisons are done
    if generate:
        assert distance(generated(model), generated(expected)) < BFLOAT16_ERROR
    wanted = output(expected, inputs)
    assert distance(output(model, inputs), wanted) < BFLOAT16_ERROR
    found = model.state_dict()
    for name, weight in expected.state_dict().items():
        same = found[name] if name in found else _stacked(name, weight, found)
        assert torch.equal(same, weight), name
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        model.apply(enable_quantization)
        assert distance(output(model, inputs), wanted) < UNRELATED / 2
    return expected


def assert_runs_as_on_a_gpu(quantized, expected):
    """The fp8 dialect has other modules there, which keep their codes. Only the kernel is ours."""

    def product(x, codes, scale, block, bias=None, *others, **options):
        weight = codes.float() * expanded(scale, codes.shape)
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)

    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(finegrained_fp8, "fp8_linear", product),
    ):
        model, missing, unexpected = load(type(expected), quantized, experts_implementation="eager")
        assert not missing | unexpected
        assert any(weight.dtype == torch.float8_e4m3fn for weight in model.parameters())
        inputs = tiny.inputs(expected)
        assert distance(output(model, inputs), output(expected, inputs)) < BFLOAT16_ERROR


def assert_fp8kit_runs(kind, quantized, reference):
    """`fp8kit.torch.load` computes what transformers does from a float32 reference."""
    expected, model = load(kind, reference, dtype=torch.float32)[0], fp8kit.torch.load(quantized)
    inputs = tiny.inputs(expected)
    assert distance(output(model, inputs), output(expected, inputs)) < 1e-3
    assert any(hasattr(module, "scaled") for module in model.modules())
