"""Each pass of a layer as one op. Exported programs hold these schemas, so they never change.

Results are C-ordered on every device, and one that is not needed is empty.
"""

import math
from typing import Any

import torch
from torch import Size, Tensor

from fp8kit._backends.libraries.torch import words_of
from fp8kit.torch._training import passes
from fp8kit.torch._training.operands import INPUT, WEIGHT, quantizers
from fp8kit.torch._training.ops import Op, empty_pair, flattened


@Op
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; x's and the weight's data and scales for the backward pass; and their amax."""
    state = seeds, peaks, handle
    output, saved = passes.forward_pass(
        x, weight, bias, state, recipe, dtype, save_weight, save_x, False
    )
    a, b, c, d = (
        x.new_empty(0) if each is None else words_of(each).contiguous().view(each.dtype)
        for each in saved[:4]
    )
    return output, a, b, c, d, x.new_empty(0) if peaks is None else torch.cat(saved[-2:])


@linear.op.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, ...]:
    def saved(matrix: Tensor, role: int) -> tuple[Tensor, ...]:
        _, made = quantizers(recipe)[role].allocate(matrix, by_rows=False, by_columns=True)
        assert made
        return tuple(each.new_empty(each.shape) for each in made)

    return (
        x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype),
        *(saved(flattened(x), INPUT) if save_x else empty_pair(x)),
        *(saved(weight, WEIGHT) if save_weight else empty_pair(x)),
        x.new_empty(0) if peaks is None else x.new_empty(2, dtype=torch.float32),
    )


@linear.register_flops
def _(x: Size, weight: Size, *others: Any, out_shape: object) -> int:
    return 2 * math.prod(x) * weight[0]


@Op
def linear_backward(
    gradient: Tensor,
    x: Tensor | None,
    x_scale: Tensor | None,
    weight: Tensor | None,
    weight_scale: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    amax: Tensor | None,
    handle: Tensor | None,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradient of x if the weight was saved, and that of the weight if x was."""
    recorded = (None,) if amax is None else (handle, amax[:1], amax[1:])
    saved = x, x_scale, weight, weight_scale, seeds, peaks, *recorded
    found = passes.backward_pass(gradient, saved, recipe, x_dtype, weight_dtype, False)
    of_x, of_weight = (gradient.new_empty(0) if each is None else each for each in found[:2])
    return of_x, of_weight


@linear_backward.op.register_fake
def _(
    gradient: Tensor, x: Tensor | None, x_scale: object, weight: Tensor | None, *others: torch.dtype
) -> tuple[Tensor, Tensor]:
    (*tokens, width), (x_dtype, weight_dtype) = gradient.shape, others[-2:]
    of_x, of_weight = empty_pair(gradient)
    if weight is not None:
        of_x = gradient.new_empty(*tokens, weight.shape[1], dtype=x_dtype)
    if x is not None:
        of_weight = gradient.new_empty(width, x.shape[1], dtype=weight_dtype)
    return of_x, of_weight
