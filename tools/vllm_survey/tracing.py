"""Follows each stored tensor into the parameter that it fills, on the meta device.

The names that vLLM's `load_weights` returns cannot tell this: they include a parameter of which
only a part was filled, and do not say from what.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WRITES = torch.ops.aten.copy_, torch.ops.aten.fill_


class Write(NamedTuple):
    """`count` elements from `offset` on were made of the stored tensors `names`."""

    names: frozenset[str]
    offset: int
    count: int


class _Number(float):
    """What `item()` gives: a 1 that remembers which stored tensors it came from."""

    names: frozenset[str]


class Trace(TorchDispatchMode):
    """Labels storages, so that every view of a tensor has its label."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: dict[torch.UntypedStorage, list[Write]] = defaultdict(list)

    def stored(self, name: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        """A tensor that stands for one in a file."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self.record(tensor, frozenset([name]))
        return tensor

    def writes(self, tensor: torch.Tensor) -> list[Write]:
        return self._writes.get(tensor.untyped_storage(), [])

    def own_writes(self, parameter: torch.Tensor) -> list[Write]:
        """Without those to other parameters, which may be slices of the same storage."""
        start, found = parameter.storage_offset(), self.writes(parameter)
        if not parameter.is_contiguous():
            return found
        return [write for write in found if start <= write.offset < start + parameter.numel()]

    def names(self, *values: Any) -> frozenset[str]:
        """The stored tensors that went into any of these values."""
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        return frozenset(n for t in tensors for write in self.writes(t) for n in write.names)

    def record(self, tensor: torch.Tensor, names: frozenset[str]) -> None:
        if names:
            write = Write(names, int(tensor.storage_offset()), tensor.numel())
            self._writes[tensor.untyped_storage()].append(write)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        if func.overloadpacket in _WRITES or func._schema.is_mutable:
            self.record(args[0], self.names(args[1:]))
        elif "like" not in func.__name__ and not func.__name__.startswith("new_"):
            for output in tree_leaves(result):
                if isinstance(output, torch.Tensor) and not self.writes(output):
                    self.record(output, self.names(args))
        return result


class StayOnMeta(TorchFunctionMode):
    """Keeps tensors from moving to a GPU, and answers for the values that they do not have."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        on_meta = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if (device := kwargs.get("device")) is not None and (on_meta or str(device) != "cpu"):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        if name == "to":
            moves = (str, torch.device)
            args = [
                "meta" if isinstance(arg, moves) and (on_meta or str(arg) != "cpu") else arg
                for arg in args
            ]
        elif name == "cuda" or (on_meta and name == "cpu"):
            return args[0].to("meta")
        elif on_meta and name == "item":
            number = _Number(1)
            number.names = self.trace.names(args[0])
            return number
        elif on_meta and name == "tolist":
            return torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu").tolist()
        elif on_meta and name == "__bool__":
            return False
        elif on_meta and name == "fill_" and isinstance(args[1], _Number):
            self.trace.record(args[0], args[1].names)
        return func(*args, **kwargs)
