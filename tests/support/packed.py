"""Random FP4 weights with their exact values, and whole models that hold them."""

from typing import NamedTuple

import torch
import transformers

from fp8kit import checkpoint

from support.checkpoints import config_of, tensors_in, write_model

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


class Weight(NamedTuple):
    """Two codes to a byte, the low half first; block scales; and the product of the two."""

    codes: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def _weight(shape, scales, factors):
    codes = torch.randint(16, shape)
    elements = _MAGNITUDES[codes % 8] * (1 - 2 * (codes // 8))
    values = elements * factors.repeat_interleave(shape[-1] // scales.shape[-1], -1)
    return Weight((codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales, values)


def mxfp4(*shape):
    exponents = torch.randint(118, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return _weight(shape, exponents, 2 ** (exponents.float() - 127))


def nvfp4(*shape):
    """Its values still lack the tensor scale."""
    scales = (torch.rand(*shape[:-1], shape[-1] // 16) * 400 + 8).to(torch.float8_e4m3fn)
    return _weight(shape, scales, scales.float())


def tiny_model(model_type, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()


def stored(model, folder):
    """The tensors and the config that transformers saves."""
    model.save_pretrained(folder)
    return tensors_in(folder), config_of(folder)


def write(folder, tensors, config):
    return write_model(folder, {n: t.contiguous().clone() for n, t in tensors.items()}, config)


def dequantized(source, out):
    return tensors_in(checkpoint.dequantize(source, out, dtype="float32").out)


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert torch.equal(found[name].float(), values.float()), name
