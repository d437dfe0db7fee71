"""Scales that are codes of a small float, under a tensor scale.

They are few beside the elements, so torch's own float32 operations, which are exact, make them.
"""

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH
from fp8kit._backends.protocol import NO_RANDOM, Backend, Operand
from fp8kit._spec.cast import make_cast
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type, tensor_divisor

_MAX = FLOATS["float32"].max


def _over(x: Tensor, number: float) -> Tensor:
    """Given a Python number, CUDA would multiply by its reciprocal."""
    return x / x.new_full((), number)


def choose_tensor_scale(amax: Tensor, scheme: Scheme) -> Tensor:
    """From the largest magnitude of each block."""
    top = amax.nan_to_num(0, 0).amax() if amax.numel() else amax.new_zeros(())
    return _over(top, tensor_divisor(scheme)).clamp(2.0**-126, _MAX).masked_fill(top == 0, 1)


def choose(backend: Backend, amax: Tensor, scheme: Scheme, tensor_scale: Tensor | None) -> Tensor:
    """Each block's scale as it is stored."""
    top = amax.new_full((), scheme.format.max)
    quotient = amax / (top if tensor_scale is None else (top * tensor_scale).clamp(max=_MAX))
    wanted = quotient.masked_fill(amax == 0, 1)
    return stored(backend, wanted, amax.isfinite(), scheme, scheme.scale_rule != "ceil")


def stored(backend: Backend, x: Tensor, valid: Tensor, scheme: Scheme, nearest: bool) -> Tensor:
    """Values rounded up, or to nearest, among the normal ones of the scales' format."""
    format = Format.of(scale_type(scheme).element)
    inside = x.clamp(format.smallest_normal, format.max).masked_fill(~valid | x.isnan(), torch.nan)
    cast = make_cast(format, "nearest_even" if nearest else "toward_positive", "saturate")
    codes: Tensor = backend.encode(Operand(inside, "float32", TORCH), cast, NO_RANDOM, format, None)
    return codes


def multiplied(
    backend: Backend, scale: Tensor, scheme: Scheme, tensor_scale: Tensor | None
) -> Tensor:
    """The float32 that each block's elements are multiplied by."""
    format = Format.of(scale_type(scheme).element)
    values: Tensor = backend.decode(Operand(scale, format, TORCH), format, "float32", None)
    if tensor_scale is None:
        return values
    product = values * tensor_scale
    return product.where(tensor_scale.isinf(), product.clamp(-_MAX, _MAX))
