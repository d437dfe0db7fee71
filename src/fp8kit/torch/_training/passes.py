"""A linear layer's forward and backward pass, over the ops of `ops.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit._spec.recipe import is_stochastic
from fp8kit.torch._training import ops
from fp8kit.torch._training.operands import GRADIENT, INPUT, WEIGHT, amax_of

# Seeds for stochastic rounding, and a history's peaks and handle.
State = tuple[Tensor | None, Tensor | None, Tensor | None]


class _Quantized(NamedTuple):
    """Data and scales each way, which are None if they were not wanted."""

    rows: tuple[Any, Any]
    columns: tuple[Any, Any]
    amax: Tensor


def _quantize(
    x: Tensor,
    recipe: str,
    role: int,
    by_rows: bool,
    by_columns: bool,
    state: State,
    earlier: tuple[Tensor, ...] = (),
) -> _Quantized:
    # Layers share an input's op only if all of its arguments are the same.
    seeds = state[0] if is_stochastic(recipe, role) else None
    data, scale, other, other_scale, amax = ops.quantize_operand(
        x, recipe, role, by_rows, by_columns, seeds, *state[1:], earlier
    )
    columns = (other, other_scale) if other.dim() == 2 else (data, scale)
    return _Quantized((data, scale), columns if by_columns else (None, None), amax)


def _covering(peaks: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """The peaks for evaluation. It never corrects a history, so one must not clip anything."""
    amax = torch.stack([amax_of(x), amax_of(weight)]).nan_to_num(0, 0)
    own = amax.new_zeros(1)  # a peak of 0 has the gradient use its own amax
    return torch.cat([torch.maximum(peaks[:2].to(x.device), amax), own])


def forward_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: State,
    recipe: str,
    dtype: torch.dtype,
    needs_x_grad: bool,
    needs_weight_grad: bool,
    sharded: bool,
) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and the tensors that `backward_pass` needs."""
    if state[1] is not None and state[2] is None:
        state = state[0], _covering(state[1], x, weight), None
    inputs = _quantize(x, recipe, INPUT, True, needs_weight_grad, state)
    weights = _quantize(weight, recipe, WEIGHT, True, needs_x_grad and not sharded, state)
    shape = *x.shape[:-1], weight.shape[0]
    factors = *inputs.rows, *weights.rows
    output = ops.multiply_operands(*factors, bias, recipe, ops.OUTPUT, shape, dtype)
    saved = (weight, None) if needs_x_grad and sharded else weights.columns
    amax = (None, None) if state[1] is None else (inputs.amax, weights.amax)
    return output, (*inputs.columns, *saved, *state, *amax)


def backward_pass(
    gradient: Tensor,
    saved: tuple[Any, ...],
    recipe: str,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    needs_bias_grad: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight and the bias. The last is at least float32.

    Each of the first two is given if the other operand was saved. One without scales has yet
    to be quantized.
    """
    x, x_scale, weight, weight_scale, seeds, peaks, handle, *amax = saved
    state, earlier = (seeds, peaks, handle), () if handle is None else tuple(amax)
    gradients = _quantize(
        gradient, recipe, GRADIENT, weight is not None, x is not None, state, earlier
    )
    of_x = of_weight = of_bias = None
    if weight is not None:
        if weight_scale is None:
            weight, weight_scale = _quantize(weight, recipe, WEIGHT, False, True, state).columns
        factors, shape = (
            (*gradients.rows, weight, weight_scale),
            (*gradient.shape[:-1], weight.shape[1]),
        )
        of_x = ops.multiply_operands(*factors, None, recipe, ops.OF_INPUT, shape, x_dtype)
    if x is not None:
        if x_scale is None:
            x, x_scale = _quantize(x, recipe, INPUT, False, True, state).columns
        factors, shape = (*gradients.columns, x, x_scale), (gradient.shape[-1], x.shape[1])
        of_weight = ops.multiply_operands(
            *factors, None, recipe, ops.OF_WEIGHT, shape, weight_dtype
        )
    if needs_bias_grad:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        of_bias = ops.flattened(gradient).sum(0, dtype=wide)
    return of_x, of_weight, of_bias
