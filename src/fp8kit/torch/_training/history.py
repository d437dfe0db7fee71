"""The amax values that delayed scaling remembers.

A backward pass only collects amax values, and histories advance when it ends. So a forward pass
that activation checkpointing reruns gets the same scales, and ranks agree in one collective.

Pickled models hold `History` and `HistoryGroup`, so their pickled states must stay as they are.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, distributed

from fp8kit._backends.libraries import torch_internals
from fp8kit._spec.recipe import ROLES

# A compiled graph holds only tensors, so it finds a history by the number in its handle.
_BY_HANDLE: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


class History:
    """Recent absolute maxima of one layer's input, weight and gradient.

    It stays on the CPU, in float32, wherever the layer is moved and whatever it is cast to.

    Attributes:
        amax: A row for each of `ROLES`, newest first. Zeros are places not yet filled.
        peaks: Each row's maximum. It is replaced and never changed, since autograd saves it.
        handle: A tensor by which ops find this history.
    """

    __module__ = "fp8kit.torch._history"

    def __init__(self, group: HistoryGroup, length: int) -> None:
        self.__setstate__({"ledger": group, "amax": torch.zeros(len(ROLES), length, device="cpu")})

    def __getstate__(self) -> dict[str, Any]:
        return {"ledger": self.group, "amax": torch.from_numpy(self.amax.copy())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.group: HistoryGroup = state["ledger"]
        self.group.histories.append(self)
        self.restore(state["amax"])
        _BY_HANDLE[number := secrets.randbits(63)] = self
        self.handle = torch.tensor(number, device="cpu")

    def restore(self, amax: Tensor) -> None:
        """Replace the history with a copy of these values."""
        self.amax = amax.float().numpy(force=True).copy()
        self._refresh()

    def advance(self, seen: npt.NDArray[np.float32]) -> None:
        """Push each role's new amax onto its row, unless it is zero."""
        for row, value in zip(self.amax, seen, strict=True):
            if value > 0:
                row[1:] = row[:-1]
                row[0] = value
        self._refresh()

    def _refresh(self) -> None:
        with torch.inference_mode(False):
            self.peaks = torch.from_numpy(self.amax.max(axis=1))


class HistoryGroup:
    """The histories of one model, and the name of the process group that they agree across."""

    __module__ = "fp8kit.torch._history"

    def __init__(self, group_name: str | None = None) -> None:
        self.group_name = group_name
        self.histories: list[History] = []
        self._pending: Callable[[], PendingAmax | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return HistoryGroup, (self.group_name,)

    def pending(self) -> PendingAmax:
        """The running backward pass's values. Only it holds them, so its failure drops them."""
        if (pending := self._pending()) is None or pending.committed:
            if torch_internals.in_compiled_autograd():  # it never runs queued callbacks
                raise RuntimeError("delayed scaling does not work under compiled autograd")
            pending = PendingAmax(self)
            self._pending = weakref.ref(pending)
            torch_internals.call_after_backward(pending.commit)
        return pending


class PendingAmax:
    """The amax values that one backward pass has seen, until it ends."""

    def __init__(self, group: HistoryGroup) -> None:
        self.group, self.committed = group, False
        self.seen: dict[History, Tensor] = {}

    def commit(self) -> None:
        """Take the maximum across ranks, and advance every history."""
        self.committed = True
        if not self.seen:
            return
        histories, name = self.group.histories, self.group.group_name
        nothing = torch.zeros_like(next(iter(self.seen.values())))
        seen = torch.stack([self.seen.get(history, nothing).to(nothing) for history in histories])
        if distributed.is_available() and distributed.is_initialized():
            group = torch_internals.process_group(name) if name else None
            distributed.all_reduce(seen, distributed.ReduceOp.MAX, group)
        for history, values in zip(histories, seen.numpy(force=True), strict=True):
            history.advance(values)


def join_outer_pass(handle: Tensor) -> None:
    """Register the history update on the outer backward pass, so that nested passes share it.

    Reentrant checkpointing reruns a forward pass inside one backward pass, then starts another.
    """
    if torch_internals.backward_pass_id() >= 0 and (history := _BY_HANDLE.get(int(handle))):
        history.group.pending()


def record(handle: Tensor, amax: Tensor) -> None:
    """Add a layer's three amax values to the running backward pass's, unless the layer is gone."""
    if history := _BY_HANDLE.get(int(handle)):
        seen, finite = history.group.pending().seen, amax.nan_to_num(0, 0)
        seen[history] = torch.maximum(seen[history], finite) if history in seen else finite
