"""What a model finds when it reads an FP8 layer's `weight`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.torch_internals import pytree

_FROZEN = (
    "the weight of a layer from fp8kit.torch.load cannot be changed. To merge an adapter, run "
    "`fp8kit quantize` with `--adapter`, or `fp8kit dequantize` and merge into that"
)
_UNTRAINABLE = (
    "the weight of a layer from fp8kit.torch.load cannot be trained. Add an adapter, or run "
    "`fp8kit dequantize` on the checkpoint and load that with transformers"
)


class LazyWeight(Tensor):
    """A tensor that dequantizes when an op reads it. Its metadata costs nothing.

    The only change that it takes is a positive factor for the whole of it, which RWKV applies when
    it starts inference. That goes to `rescale`. `look_up` gives an embedding's rows for some ids.
    """

    _meta: Tensor  # the shape, strides and dtype
    _compute: Callable[[], Tensor]
    _rescale: Callable[[float], None] | None
    _look_up: Callable[[Tensor], Tensor] | None
    __torch_function__ = torch_internals.no_torch_function

    def __new__(
        cls,
        meta: Tensor,
        device: torch.device,
        compute: Callable[[], Tensor],
        rescale: Callable[[float], None] | None = None,
        look_up: Callable[[Tensor], Tensor] | None = None,
    ) -> Self:
        self = torch_internals.tensor_without_storage(
            cls, meta.shape, meta.stride(), dtype=meta.dtype, device=device
        )
        self._meta, self._compute, self._rescale, self._look_up = meta, compute, rescale, look_up
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise TypeError(_FROZEN)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Refuse to be trained, since no gradient would ever reach the weight."""
        if requires_grad:
            raise TypeError(_UNTRAINABLE)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self._compute()})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        (first, *rest), options = arguments, options or {}
        if op is torch.ops.aten.embedding.default and isinstance(first, cls) and first._look_up:
            return first._look_up(rest[0])
        if op.is_view and isinstance(first, cls):
            return first._lazy_view(op, rest, options)
        factor = None if options else _factor(op.overloadpacket.__name__, rest)
        if factor and isinstance(first, cls) and first._rescale:
            first._rescale(factor)
            return first
        targets = pytree.tree_leaves(options.get("out", first))
        if torch_internals.is_mutating(op) and any(isinstance(each, cls) for each in targets):
            raise TypeError(_FROZEN)
        arguments, options = pytree.tree_map_only(cls, lambda x: x._compute(), (arguments, options))
        return op(*arguments, **options)

    def _lazy_view(self, op: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
        """Views are lazy too, so that a write through one raises instead of changing a copy."""
        # In inference mode, ops such as `to` and `reshape` arrive whole, and may copy after all.
        if (result := op.decompose(self, *arguments, **options)) is not NotImplemented:
            return result

        def compute() -> Any:
            return op(self._compute(), *arguments, **options)

        meta = op(self._meta, *arguments, **options)
        if isinstance(meta, Tensor):
            return LazyWeight(meta, self.device, compute)
        # The pieces from `split` or `unbind` share one wide copy, which only they can reach.
        return [
            LazyWeight(each, self.device, functools.partial(torch.detach, piece))
            for each, piece in zip(meta, compute(), strict=True)
        ]


def _factor(op: str, operands: list[Any]) -> float | None:
    """The positive number by which an op multiplies in place, if that is what it does."""
    match op, operands:
        case "mul_" | "div_", [int() | float() as number] if 0 < number < math.inf:
            return number if op == "mul_" else 1 / number
    return None
