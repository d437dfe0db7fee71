"""The differentiable product of groups of rows, each by a weight of its own.

It saves its operands wide, and each pass is one op. That also lets `torch.func` transform it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Size, Tensor

from fp8kit._backends.libraries.torch_internals import in_func_transform
from fp8kit.torch._training import passes
from fp8kit.torch._training.ops import Op
from fp8kit.torch._training.quantizing import Scaling
from fp8kit.torch._training.tensor_scales import record_input


def grouped(
    x: Tensor, weights: Tensor, offsets: Tensor, scaling: Scaling, dtype: torch.dtype
) -> Tensor:
    """Each group of x's rows through its own weight, of shape (out, in). Nothing is delayed."""
    settings = scaling.seeds, scaling.recipe, dtype, scaling.watch_key, scaling.weight_amax
    record = scaling.input_amax, torch.is_grad_enabled() and weights.requires_grad
    apply: Any = _Grouped.apply
    if torch.compiler.is_dynamo_compiling() and in_func_transform():
        apply = torch.compiler.disable(apply)  # there, Dynamo would drop the backward pass
    product: Tensor = apply(x, weights, offsets, *settings, *record)
    return product


def _groups(offsets: Tensor, rows: int, scaling: Scaling) -> Iterator[tuple[int, slice, Scaling]]:
    """The groups that have rows. Reading the offsets is the one wait for a device."""
    borders = [0, *offsets.tolist()]
    if sorted(borders) != borders or borders[-1] > rows:
        raise ValueError(f"offsets must not fall, and must lie from 0 to {rows}; got {borders[1:]}")
    for number, (start, end) in enumerate(itertools.pairwise(borders)):
        if start < end:
            own = None if scaling.seeds is None else scaling.seeds ^ number
            yield number, slice(start, end), scaling._replace(seeds=own)


@Op
def grouped_product(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    seeds: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    watch_key: str = "",
    weight_amax: Tensor | None = None,
    input_amax: Tensor | None = None,
    is_learning: bool = False,
) -> Tensor:
    """The forward pass of `grouped`. Exported programs hold it, so new arguments need defaults."""
    output = x.new_zeros(len(x), weights.shape[1], dtype=dtype)
    if input_amax is not None:
        record_input(input_amax, x, is_learning)
    common = Scaling.from_key(recipe, seeds, watch_key=watch_key, weight_amax=weight_amax)
    for number, rows, scaling in _groups(offsets, len(x), common):
        output[rows] = passes.forward_pass(x[rows], weights[number], None, scaling, dtype)[0]
    return output


@grouped_product.op.register_fake
def _(x: Tensor, weights: Tensor, *others: Any) -> Tensor:
    _, _, _, dtype, *_ = others
    return x.new_empty(x.shape[0], weights.shape[1], dtype=dtype)


@grouped_product.register_flops
def _(x: Size, *others: Any, out_shape: Size) -> int:
    return 2 * x[1] * math.prod(out_shape)


@Op
def grouped_gradients(
    gradient: Tensor,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    seeds: Tensor | None,
    weight_amax: Tensor | None,
    recipe: str,
    watch_key: str,
    of_x: bool,
    of_weights: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of `grouped_product`. One that is not wanted is empty."""
    x_grad = x.new_zeros(x.shape if of_x else 0)
    weights_grad = weights.new_zeros(weights.shape if of_weights else 0)
    common = Scaling.from_key(recipe, seeds, watch_key=watch_key, weight_amax=weight_amax)
    for number, rows, scaling in _groups(offsets, len(x), common):
        inputs, weight = x[rows] if of_weights else None, weights[number] if of_x else None
        saved = passes.Saved(inputs, None, weight, None)
        found = passes.backward_pass(gradient[rows], saved, scaling, x.dtype, weights.dtype)
        if found.x is not None:
            x_grad[rows] = found.x
        if found.weight is not None:
            weights_grad[number] = found.weight
    return x_grad, weights_grad


@grouped_gradients.op.register_fake
def _(gradient: Tensor, x: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    of_x, of_weights = others[-2:]
    return x.new_empty(x.shape if of_x else 0), weights.new_empty(
        weights.shape if of_weights else 0
    )


@grouped_gradients.register_flops
def _(gradient: Size, x: Size, *others: Any, out_shape: object) -> int:
    products: int = sum(others[-2:])  # one for each gradient that is wanted
    return products * 2 * x[1] * math.prod(gradient)


class _Grouped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weights: Tensor, offsets: Tensor, *settings: Any) -> Any:
        return grouped_product(x, weights, offsets, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weights, offsets, seeds, ctx.recipe, _, ctx.watch_key, weight_amax, _, _ = inputs
        ctx.save_for_backward(x, weights, offsets, seeds, weight_amax)
        ctx.is_transformed = in_func_transform()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled() and not ctx.is_transformed:
            raise RuntimeError("an FP8 product has no second derivative: drop create_graph=True")
        compute: Any = _Gradients.apply if ctx.is_transformed else grouped_gradients
        wanted = ctx.needs_input_grad[:2]
        of_x, of_weights = compute(gradient, *ctx.saved_tensors, ctx.recipe, ctx.watch_key, *wanted)
        return of_x if wanted[0] else None, of_weights if wanted[1] else None, *[None] * 8


class _Gradients(torch.autograd.Function):
    """`torch.func` always records a backward pass, so the error waits until that is used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return grouped_gradients(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("an FP8 product has no second derivative")
