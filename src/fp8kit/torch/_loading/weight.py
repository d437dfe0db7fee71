"""What a model finds when it reads an FP8 layer's `weight`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# These stay lazy, or else a write to the result would be lost in silence.
_VIEWS = ("alias", "detach", "numpy_T", "permute", "select", "slice", "t", "transpose", "view")


class LazyWeight(Tensor):
    """Most only ask for its dtype, which is free. An op gets values for as long as it runs."""

    _meta: Tensor
    _compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> Self:
        self = cls._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), dtype=meta.dtype, device=device
        )
        self._meta, self._compute = meta, compute
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self._compute()})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        (first, *rest), options = arguments, options or {}
        if op.overloadpacket.__name__ in _VIEWS:
            meta = op(first._meta, *rest, **options)
            return cls(meta, first.device, lambda: op(first._compute(), *rest, **options))
        written = tree_leaves(options.get("out", first)) if op._schema.is_mutable else []
        if any(isinstance(each, cls) for each in written):
            raise TypeError("the weight of a layer from fp8kit.torch.load cannot be changed")
        arguments, options = tree_map_only(cls, lambda x: x._compute(), (arguments, options))
        return op(*arguments, **options)
