"""The amax values that delayed scaling remembers.

A backward pass only notes what it sees, and histories advance when it ends. So a forward pass that
is run again by activation checkpointing gets the same scales, and ranks agree in one collective.

Pickled models name `History` and `Ledger`, so those names and their pickled states must stay.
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
from fp8kit.torch._recipe import ROLES

# A compiled graph holds only tensors, so it finds a history by the number in its handle.
_BY_HANDLE: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


class History:
    """One layer's. It stays on the CPU, in float32, whatever becomes of the layer.

    Attributes:
        amax: A row for each of `ROLES`, newest first. Zeros are places not yet filled.
        peaks: Each row's maximum. It is replaced and never changed, since autograd saves it.
    """

    def __init__(self, ledger: Ledger, length: int) -> None:
        self.__setstate__({"ledger": ledger, "amax": torch.zeros(len(ROLES), length, device="cpu")})

    def __getstate__(self) -> dict[str, Any]:
        return {"ledger": self.ledger, "amax": torch.from_numpy(self.amax.copy())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.ledger: Ledger = state["ledger"]
        self.ledger.histories.append(self)
        self.restore(state["amax"])
        _BY_HANDLE[number := secrets.randbits(63)] = self
        self.handle = torch.tensor(number, device="cpu")

    def restore(self, amax: Tensor) -> None:
        """Take a copy of these values."""
        self.amax = amax.float().numpy(force=True).copy()
        self._refresh()

    def advance(self, seen: npt.NDArray[np.float32]) -> None:
        """Add the values that are positive."""
        for row, value in zip(self.amax, seen, strict=True):
            if value > 0:
                row[1:] = row[:-1]
                row[0] = value
        self._refresh()

    def _refresh(self) -> None:
        with torch.inference_mode(False):
            self.peaks = torch.from_numpy(self.amax.max(axis=1))


class Ledger:
    """The histories of one model, and the name of the process group that they agree across."""

    def __init__(self, group_name: str | None = None) -> None:
        self.group_name = group_name
        self.histories: list[History] = []
        self._notes: Callable[[], _Notes | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.group_name,)

    def notes(self) -> _Notes:
        """Those of the running backward pass. It alone owns them, so they go if it fails."""
        if (notes := self._notes()) is None or notes.entered:
            if torch_internals.in_compiled_autograd():  # which would never call back
                raise RuntimeError("delayed scaling does not work under compiled autograd")
            notes = _Notes(self)
            self._notes = weakref.ref(notes)
            torch_internals.call_after_backward(notes.enter)
        return notes


class _Notes:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.entered = ledger, False
        self.seen: dict[History, Tensor] = {}

    def enter(self) -> None:
        self.entered = True
        if not self.seen:
            return
        histories, name = self.ledger.histories, self.ledger.group_name
        nothing = torch.zeros_like(next(iter(self.seen.values())))
        seen = torch.stack([self.seen.get(history, nothing).to(nothing) for history in histories])
        if distributed.is_available() and distributed.is_initialized():
            group = torch_internals.process_group(name) if name else None
            distributed.all_reduce(seen, distributed.ReduceOp.MAX, group)
        for history, values in zip(histories, seen.numpy(force=True), strict=True):
            history.advance(values)


def expect(handle: Tensor) -> None:
    """Reentrant checkpointing nests backward passes. The one that recomputes takes their notes."""
    if torch_internals.backward_pass_id() >= 0 and (history := _BY_HANDLE.get(int(handle))):
        history.ledger.notes()


def record(handle: Tensor, amax: Tensor) -> None:
    """Note the amax values of a layer's three tensors, unless the layer is gone."""
    if history := _BY_HANDLE.get(int(handle)):
        seen, finite = history.ledger.notes().seen, amax.nan_to_num(0, 0)
        seen[history] = torch.maximum(seen[history], finite) if history in seen else finite
