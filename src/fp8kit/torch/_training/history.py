"""The amax values that delayed scaling remembers.

A backward pass only collects amax values, and histories advance when it ends. So a forward pass
that activation checkpointing reruns gets the same scales, and ranks agree in one collective.
Histories stay on the layers' device, and the host never waits for them.

Pickled models hold `History` and `HistoryGroup`, so their pickled states must stay as they are.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.dlpack import from_dlpack

from fp8kit._backends.choose import uses_triton
from fp8kit._backends.libraries import describe, torch_internals
from fp8kit._spec.recipe import ROLES

# A compiled graph holds only tensors, so it finds a history by the number in its handle.
_BY_HANDLE: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


class History:
    """Recent absolute maxima of one layer's input, weight and gradient, in float32.

    Attributes:
        amax: A row for each of `ROLES`, newest first. Zeros are places not yet filled.
        peaks: Each row's maximum. It is replaced and never changed, since autograd saves it.
        filled: For each row, whether the host knows that its peak is not 0.
        handle: A tensor on the CPU by which ops find this history.
    """

    __module__ = "fp8kit.torch._history"

    def __init__(self, group: HistoryGroup, length: int) -> None:
        self.__setstate__({"ledger": group, "amax": torch.zeros(len(ROLES), length, device="cpu")})

    def __getstate__(self) -> dict[str, Any]:
        return {"ledger": self.group, "amax": self.amax.to("cpu", copy=True)}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.group: HistoryGroup = state["ledger"]
        self.group.histories.append(self)
        self.restore(state["amax"], torch.device("cpu"))
        _BY_HANDLE[number := secrets.randbits(63)] = self
        self.handle = torch.tensor(number, device="cpu")

    @torch.inference_mode(False)
    def restore(self, amax: Tensor, device: torch.device) -> None:
        """Replace the history with a copy of these values, on this device."""
        self.filled: list[bool] = (amax > 0).any(1).tolist()
        self.amax = amax.detach().to(device, torch.float32, copy=True)
        self.peaks = self.amax.amax(1)
        self.group.forget_table()

    def follow(self, x: Tensor) -> None:
        """Move from the CPU to the GPU of a layer's tensor, if it is on one."""
        if x.is_cuda and self.amax.is_cpu:
            self.restore(self.amax, x.device)


class HistoryGroup:
    """The histories of one model, and the name of the process group that they agree across."""

    __module__ = "fp8kit.torch._history"

    def __init__(self, group_name: str | None = None) -> None:
        self.group_name = group_name
        self.histories: list[History] = []
        self._pending: Callable[[], PendingAmax | None] = lambda: None
        self.forget_table()

    def __reduce__(self) -> tuple[Any, ...]:
        return HistoryGroup, (self.group_name,)

    def forget_table(self) -> None:
        """Note that a history has been added or replaced."""
        self._table: Tensor | None = None  # all histories, which are views of it
        self._copy: tuple[Tensor, Any] | None = None  # peaks on their way to the host

    def pending(self) -> PendingAmax:
        """The running backward pass's values. Only it holds them, so its failure drops them."""
        if (pending := self._pending()) is None or pending.committed:
            if torch_internals.in_compiled_autograd():  # it never runs queued callbacks
                raise RuntimeError("delayed scaling does not work under compiled autograd")
            pending = PendingAmax(self)
            self._pending = weakref.ref(pending)
            torch_internals.call_after_backward(pending.commit)
        return pending

    def advance(self, seen: Sequence[Tensor]) -> None:
        """Push each role's new amax values, one for each history, unless zero, Inf or NaN."""
        device = seen[0].device
        if self._table is None or self._table.device != device:
            self._table = torch.stack([history.amax.to(device) for history in self.histories])
        self._table, peaks = _advanced(self._table, seen)
        peaks = peaks[:, : len(ROLES)]
        for history, amax, peak in zip(self.histories, self._table, peaks, strict=True):
            # The same memory in a storage of its own, since `torch.export` cannot save a view.
            history.amax, history.peaks = amax, from_dlpack(torch_internals.to_dlpack(peak))
        self._learn_which_are_filled(peaks)

    def _learn_which_are_filled(self, peaks: Tensor) -> None:
        """Until the host knows, a GPU measures each tensor first, and gives the same bytes."""
        if self._copy is None and not all(all(history.filled) for history in self.histories):
            copy = peaks.to("cpu", non_blocking=peaks.is_cuda)
            done = torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None
            self._copy = copy, done
        if self._copy and (self._copy[1] is None or self._copy[1].query()):
            for history, values in zip(self.histories, self._copy[0].tolist(), strict=True):
                history.filled = [value > 0 for value in values]
            self._copy = None


def _advanced(table: Tensor, seen: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The new histories, and their peaks in rows of four, which compilers want aligned."""
    if uses_triton(describe(table)):
        from fp8kit._backends.triton.training import advance

        return advance(table, seen)
    new = _finite(torch.stack(list(seen), 1))[..., None]
    table = torch.cat([new, table[..., :-1]], -1).where(new > 0, table)
    return table, torch.nn.functional.pad(table.amax(-1), (0, 1))


def _finite(amax: Tensor) -> Tensor:
    return amax.nan_to_num(0, 0)


class PendingAmax:
    """The amax values that one backward pass has seen, until it ends. Each is a tensor of one."""

    def __init__(self, group: HistoryGroup) -> None:
        self.group, self.committed = group, False
        self.seen: dict[History, Sequence[Tensor]] = {}

    def commit(self) -> None:
        """Take the maximum across ranks, and advance every history."""
        self.committed = True
        if not self.seen:
            return
        histories, name = self.group.histories, self.group.group_name
        seen = next(iter(self.seen.values()))
        has_ranks = distributed.is_available() and distributed.is_initialized()
        if len(histories) > 1 or has_ranks:
            device, missing = seen[0].device, len(self.seen) < len(histories)
            nothing = [torch.zeros_like(seen[0])] * len(ROLES) if missing else seen
            by_role = zip(*(self.seen.get(history, nothing) for history in histories), strict=True)
            joined = torch.cat([amax.to(device) for role in by_role for amax in role])
            if has_ranks:
                joined, group = (
                    _finite(joined),
                    torch_internals.process_group(name) if name else None,
                )
                distributed.all_reduce(joined, distributed.ReduceOp.MAX, group)
            seen = joined.chunk(len(ROLES))
        self.group.advance(seen)


def refuse_capture(x: Tensor) -> None:
    """Histories are advanced from Python, which the replay of a CUDA graph does not run."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would replay stale delayed scales: use 'current'")


def is_filled(handle: Tensor | None, peaks: Tensor, role: int) -> bool:
    """Whether a role's peak is known not to be 0. That is known of the newest peaks alone."""
    history = None if handle is None else _BY_HANDLE.get(int(handle))
    return bool(history and history.filled[role] and history.peaks.data_ptr() == peaks.data_ptr())


def join_outer_pass(handle: Tensor) -> None:
    """Register the history update on the outer backward pass, so that nested passes share it.

    Reentrant checkpointing reruns a forward pass inside one backward pass, then starts another.
    """
    if torch_internals.backward_pass_id() >= 0 and (history := _BY_HANDLE.get(int(handle))):
        history.group.pending()


def record(handle: Tensor, amax: Sequence[Tensor]) -> None:
    """Add a layer's three amax values to the running backward pass's, unless the layer is gone."""
    if history := _BY_HANDLE.get(int(handle)):
        seen = history.group.pending().seen
        if history in seen:
            amax = torch.maximum(
                *(_finite(torch.cat(list(x))) for x in (seen[history], amax))
            ).split(1)
        seen[history] = amax
