"""`matmul`: the differentiable FP8 product of two tensors, batched or grouped."""

from typing import get_args

import torch
from torch import Tensor

from fp8kit._spec.recipe import Preset, RecipeLike, recipe_of
from fp8kit.torch._training.grouped import grouped
from fp8kit.torch._training.product import result_dtype, scaled_product, scaling_for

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
    product = grouped(a, b.mT, offsets, scaling_for(known, a), result_dtype(a, b))
    return product if product.dim() == len(shape) else product.view(shape)
