"""A linear layer's forward and backward pass, from quantized operands and their products."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._spec.recipe import Role
from fp8kit.torch._training import ops
from fp8kit.torch._training.operands import Codes
from fp8kit.torch._training.quantizing import Scaling, quantize


class Saved(NamedTuple):
    """What a backward pass needs. It is flat, since autograd saves only tensors.

    x gives the weight's gradient and the weight gives x's, so each is None if that is not wanted.
    With scales, it is quantized by columns already.
    """

    x: Tensor | None
    x_scale: Tensor | None
    weight: Tensor | None
    weight_scale: Tensor | None
    x_amax: Tensor | None = None
    weight_amax: Tensor | None = None


class Gradients(NamedTuple):
    """The gradients that were wanted. The bias's is at least float32."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def forward_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scaling: Scaling,
    dtype: torch.dtype,
    needs_x_grad: bool = False,
    needs_weight_grad: bool = False,
    sharded: bool = False,
) -> tuple[Tensor, Saved]:
    """The output, and what `backward_pass` needs. A `sharded` weight is saved wide."""
    inputs = quantize(x, "input", scaling, True, needs_weight_grad)
    weights = quantize(weight, "weight", scaling, True, needs_x_grad and not sharded)
    shape = *x.shape[:-1], weight.shape[0]
    output = ops.multiply_operands(
        *inputs.rows, *weights.rows, bias, scaling.recipe, "output", shape, dtype
    )
    x_data, x_scale = inputs.columns if needs_weight_grad else (None, None)
    weight_data = weight_scale = None
    if needs_x_grad:
        weight_data, weight_scale = (weight, None) if sharded else weights.columns
    amax = (None, None) if scaling.handle is None else (inputs.amax, weights.amax)
    return output, Saved(x_data, x_scale, weight_data, weight_scale, *amax)


def backward_pass(
    gradient: Tensor,
    saved: Saved,
    scaling: Scaling,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    needs_bias_grad: bool = False,
) -> Gradients:
    """The gradients, given that of the output."""
    x, weight, recipe = saved.x, saved.weight, scaling.recipe
    amax = saved.x_amax, saved.weight_amax
    gradients = quantize(gradient, "gradient", scaling, weight is not None, x is not None, amax)
    of_x = of_weight = of_bias = None
    if weight is not None:
        factors = *gradients.rows, *_by_columns(weight, saved.weight_scale, "weight", scaling)
        shape = *gradient.shape[:-1], weight.shape[1]
        of_x = ops.multiply_operands(*factors, None, recipe, "input_gradient", shape, x_dtype)
    if x is not None:
        factors = *gradients.columns, *_by_columns(x, saved.x_scale, "input", scaling)
        shape = gradient.shape[-1], x.shape[1]
        of_weight = ops.multiply_operands(
            *factors, None, recipe, "weight_gradient", shape, weight_dtype
        )
    if needs_bias_grad:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        of_bias = ops.flattened(gradient).sum(0, dtype=wide)
    return Gradients(of_x, of_weight, of_bias)


def _by_columns(saved: Tensor, scale: Tensor | None, role: Role, scaling: Scaling) -> Codes:
    if scale is None:
        return quantize(saved, role, scaling, False, True).columns
    return Codes(saved, scale)
