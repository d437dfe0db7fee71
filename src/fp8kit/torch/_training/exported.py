"""A layer's forward pass as one op. Exported programs hold it, so new arguments need defaults."""

import math
from typing import Any

import torch
from torch import Size, Tensor

from fp8kit.torch._training.ops import Op
from fp8kit.torch._training.passes import forward_pass
from fp8kit.torch._training.quantizing import Scaling


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, dtype: torch.dtype
) -> Tensor:
    """The output of `forward_pass`, for `torch.export` to record."""
    state = scaling.seeds, scaling.peaks, scaling.handle if scaling.training else None
    options = dtype, False, False, scaling.weight_amax
    output: Tensor = linear(x, weight, bias, scaling.recipe, *state, *options)[0]
    return output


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
    weight_amax: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output. The other results and the two flags only fill the schema.

    The peaks are frozen, so the handle says no more than that the layer was in training mode.
    """
    scaling = Scaling.from_key(
        recipe, seeds, peaks, training=handle is not None, weight_amax=weight_amax
    )
    return _padded(forward_pass(x, weight, bias, scaling, dtype)[0])


@linear.op.register_fake
def _(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, _, _, _, dtype, *_ = others
    return _padded(x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype))


@linear.register_flops
def _(x: Size, weight: Size, *others: Any, out_shape: object) -> int:
    return 2 * math.prod(x) * weight[0]


def _padded(output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    a, b, c, d, e = (output.new_empty(0) for _ in range(5))
    return output, a, b, c, d, e
