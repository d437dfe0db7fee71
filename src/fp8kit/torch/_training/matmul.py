"""`matmul`: the differentiable FP8 product of two tensors, batched or grouped."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Size, Tensor

from fp8kit._spec.recipe import Preset, Recipe, RecipeLike, recipe_of
from fp8kit.torch._training import passes
from fp8kit.torch._training.ops import Op
from fp8kit.torch._training.product import draw_seeds, result_dtype, scaled_product
from fp8kit.torch._training.quantizing import Scaling

_PRESETS = {name: recipe_of(name) for name in get_args(Preset)}  # Dynamo cannot make a recipe


def matmul(
    a: Tensor, b: Tensor, recipe: RecipeLike = "current", *, offsets: Tensor | None = None
) -> Tensor:
    """`a @ b`, with quantized operands in this product and in both gradients'.

    `a` is the recipe's input and `b` its weight. If `b` is a batch, each of its matrices makes a
    product of its own, with its own scales.

    Args:
        a: (..., K) if `b` is one matrix, and otherwise (..., M, K).
        b: (..., K, N). Batches broadcast.
        recipe: As for `convert`, but not delayed: a function has no place for a history.
        offsets: Makes the product grouped, as for a mixture's experts. `a` is then (M, K) and `b`
            (groups, K, N), and `offsets` has the row of `a` at which each group ends. A group may
            be empty. Rows after the last group give zeros.

    >>> matmul(torch.ones(3, 1), torch.tensor([[[2.0]], [[4.0]]]), offsets=torch.tensor([1, 3]))
    tensor([[2.],
            [4.],
            [4.]])
    """
    known = (isinstance(recipe, str) and _PRESETS.get(recipe)) or recipe_of(recipe)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise TypeError(f"matmul takes two tensors; got {type(a).__name__} and {type(b).__name__}")
    if known.history:
        raise ValueError("matmul keeps no history for delayed scaling: use 'current', or a Linear")
    if b.dim() < 2 or a.dim() < 1 + (b.dim() > 2) or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if a.device != b.device:
        raise RuntimeError(f"a is on {a.device} and b on {b.device}")
    if offsets is None and b.dim() == 2:
        return scaled_product(a, b.mT, None, known)
    shape = *a.shape[:-1], b.shape[-1]
    if offsets is None:
        batch, rows = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2]
        shape = *batch, rows, b.shape[-1]
        a, b = a.expand(*batch, -1, -1).flatten(0, -2), b.expand(*batch, -1, -1).flatten(0, -3)
        offsets = torch.arange(1, len(b) + 1, device="cpu") * rows
    elif not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be a tensor of int32 or int64; got {offsets!r}")
    elif (a.dim(), b.dim()) != (2, 3) or offsets.shape != b.shape[:1]:
        found = ", ".join(str(tuple(each.shape)) for each in (a, b, offsets))
        raise ValueError(f"a grouped product takes (M, K), (G, K, N) and G offsets; got {found}")
    product = grouped(a, b.mT, offsets, known)
    return product if product.dim() == len(shape) else product.view(shape)


def grouped(
    x: Tensor, weights: Tensor, offsets: Tensor, recipe: Recipe, watch_key: str = ""
) -> Tensor:
    """Each group of x's rows through its own weight, of shape (out, in)."""
    settings = draw_seeds(recipe, x), recipe._key, result_dtype(x, weights), watch_key
    product: Tensor = _Grouped.apply(x, weights, offsets, *settings)  # type: ignore[no-untyped-call]
    return product


def _groups(
    offsets: Tensor, rows: int, seeds: Tensor | None, recipe: str, watch_key: str
) -> Iterator[tuple[int, slice, Scaling]]:
    """The groups that have rows. Reading the offsets is the one wait for a device."""
    borders = [0, *offsets.tolist()]
    if sorted(borders) != borders or borders[-1] > rows:
        raise ValueError(f"offsets must not fall, and must lie from 0 to {rows}; got {borders[1:]}")
    for number, (start, end) in enumerate(itertools.pairwise(borders)):
        if start < end:
            own = None if seeds is None else seeds ^ number
            scaling = Scaling.from_key(recipe, own, watch_key=watch_key)
            yield number, slice(start, end), scaling


@Op
def grouped_product(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    seeds: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    watch_key: str = "",
) -> Tensor:
    """The forward pass of `grouped`. Exported programs hold it, so new arguments need defaults."""
    output = x.new_zeros(len(x), weights.shape[1], dtype=dtype)
    for number, rows, scaling in _groups(offsets, len(x), seeds, recipe, watch_key):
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
    recipe: str,
    watch_key: str,
    of_x: bool,
    of_weights: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of `grouped_product`. One that is not wanted is empty."""
    x_grad = x.new_zeros(x.shape if of_x else 0)
    weights_grad = weights.new_zeros(weights.shape if of_weights else 0)
    for number, rows, scaling in _groups(offsets, len(x), seeds, recipe, watch_key):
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
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, offsets: Tensor, *settings: Any) -> Any:
        seeds, ctx.recipe, _, ctx.watch_key = settings
        ctx.save_for_backward(x, weights, offsets, seeds)
        return grouped_product(x, weights, offsets, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("an FP8 product has no second derivative: drop create_graph=True")
        wanted = ctx.needs_input_grad[:2]
        of_x, of_weights = grouped_gradients(
            gradient, *ctx.saved_tensors, ctx.recipe, ctx.watch_key, *wanted
        )
        return of_x if wanted[0] else None, of_weights if wanted[1] else None, *[None] * 5
