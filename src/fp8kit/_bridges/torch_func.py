"""What `torch.func` needs of an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_by_loop(op: Callable[..., Any], info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
    """A rule for `vmap` under which each member of the batch gets its own scales and stream."""
    if not info.batch_size:
        raise ValueError("fp8kit cannot be mapped over an empty batch")

    def member(number: int) -> list[Any]:
        pairs = zip(arguments, axes, strict=True)
        return [x.select(axis, number) if isinstance(axis, int) else x for x, axis in pairs]

    results = [op(*member(number)) for number in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def map_round(info: Any, axes: tuple[Any, ...], x: Tensor, *options: Any) -> Any:
    """The rule of `round`. Only stochastic rounding depends on an element's place."""
    if options[1] == "stochastic":
        return map_by_loop(torch.ops.fp8kit.round, info, axes, x, *options)
    return torch.ops.fp8kit.round(x, *options), axes[0]


class Round(torch.autograd.Function):
    """The op `round`, whose own gradient `torch.func` cannot use."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *options: Any) -> Any:
        return torch.ops.fp8kit.round(x, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, *[None] * 6
