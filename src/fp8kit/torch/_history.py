"""The amax values that delayed scaling remembers.

A backward pass only notes what it sees, and histories advance when it ends. So a forward pass that
is run again by activation checkpointing gets the same scales, and ranks agree in one collective.
"""

from __future__ import annotations

import secrets
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, distributed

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
        ledger.histories.append(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"ledger": self.ledger, "amax": torch.from_numpy(self.amax.copy())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.ledger: Ledger = state["ledger"]
        self.seen: Tensor | None = None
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
    """The histories of one model, and the process group that they agree across."""

    def __init__(self, group: distributed.ProcessGroup | None = None) -> None:
        self.histories: list[History] = []
        self.group_name = None if group is None else group.group_name  # a group cannot be copied
        self.waiting = False

    def note_forward(self) -> None:
        """Reentrant checkpointing nests backward passes: wait for the one that is recomputing."""
        if torch._C._current_graph_task_id() < 0:
            self.waiting = False  # even if the last backward pass failed
        else:
            self.wait()

    def wait(self) -> None:
        """Advance once the running backward pass ends."""
        if not self.waiting:
            self.waiting = True
            torch.autograd.Variable._execution_engine.queue_callback(self._advance)

    def _advance(self) -> None:
        self.waiting = False
        found = [history.seen for history in self.histories]
        nothing = next((torch.zeros_like(each) for each in found if each is not None), None)
        if nothing is None:
            return
        seen = torch.stack([nothing if each is None else each.to(nothing) for each in found])
        if distributed.is_available() and distributed.is_initialized():
            name = self.group_name
            group = name and distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]
            distributed.all_reduce(seen, distributed.ReduceOp.MAX, group)
        for history, values in zip(self.histories, seen.numpy(force=True), strict=True):
            history.seen = None
            history.advance(values)


def record(handle: Tensor, amax: Tensor) -> None:
    """Note the amax values of a layer's three tensors, during a backward pass."""
    if (history := _BY_HANDLE.get(int(handle))) is None:
        return  # the layer is gone
    finite = amax.nan_to_num(0, 0)
    history.seen = finite if history.seen is None else torch.maximum(history.seen, finite)
    history.ledger.wait()
