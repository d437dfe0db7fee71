"""The amax values that delayed scaling remembers.

A backward pass only collects amax values, and histories advance when it ends, so that ranks agree
in one collective. Histories stay on the layers' device, and the host never waits for them.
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
from fp8kit._spec.recipe import ROLES, Role
from fp8kit.torch._training.reruns import ForwardLog

# A compiled graph holds only tensors, so it finds a history by the number in its handle.
_BY_HANDLE: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


class History:
    """Recent absolute maxima of one layer's input, weight and gradient, in float32.

    Attributes:
        amax: A row for each of `ROLES`, newest first. Zeros are places not yet filled.
        peaks: Each row's maximum. It is replaced and never changed, since autograd saves it.
        filled: For each row, whether the host knows that its peak is not 0.
        handle: A tensor on the CPU by which ops find this history.
        mode_log: Whether the layer's recent forward passes were in training mode.
    """

    def __init__(self, group: HistoryGroup, length: int) -> None:
        self.__setstate__({"ledger": group, "amax": torch.zeros(len(ROLES), length, device="cpu")})

    def __getstate__(self) -> dict[str, Any]:
        # Stored pickles have these two keys.
        return {"ledger": self.group, "amax": self.amax.to("cpu", copy=True)}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.group: HistoryGroup = state["ledger"]
        self.group.histories.append(self)
        self.mode_log: ForwardLog[bool] = ForwardLog()
        self._store(state["amax"], torch.device("cpu"))
        self.group.forget_peaks()
        _BY_HANDLE[number := secrets.randbits(63)] = self
        self.handle = torch.tensor(number, device="cpu")

    def restore(self, amax: Tensor) -> None:
        """Replace the history with a copy of these values."""
        self._store(amax, self.amax.device)
        self.group.forget_peaks()

    def clear(self) -> None:
        """Forget every value."""
        self.restore(torch.zeros_like(self.amax, device="cpu"))

    def follow(self, x: Tensor) -> None:
        """Move from the CPU to the GPU of a layer's tensor, if it is on one."""
        if x.is_cuda and self.amax.is_cpu:  # the values stay, so the group's `all_peaks` does too
            self._store(self.amax, x.device)

    @torch.inference_mode(False)
    def _store(self, amax: Tensor, device: torch.device) -> None:
        self.filled: list[bool] = (amax > 0).any(1).tolist()
        self.amax = amax.detach().to(device, torch.float32, copy=True)
        self.peaks = self.amax.amax(1)
        self.group.forget_table()

    def is_filled(self, peaks: Tensor, row: int) -> bool:
        """Whether a peak is known not to be 0. That is known of the newest peaks alone."""
        return self.filled[row] and self.peaks.data_ptr() == peaks.data_ptr()

    def peaks_for_call(self, peaks: Tensor, role: Role, training: bool) -> Tensor:
        """The peaks to quantize by, given those that the layer has read from this history.

        They differ if checkpointing is repeating a forward pass that had older ones.
        """
        group, node = self.group, torch_internals.running_node()
        if node is None:  # an ordinary forward pass
            group.forward_log.note(group.all_peaks())  # for the weight too: FSDP gathers it early
            if role == "input":
                self.mode_log.note(training)
            return peaks
        # A reentrant checkpoint reruns its layers in one backward pass, and then starts another
        # for their new nodes. Asking here makes the outer pass the one that advances histories.
        outer = group.backward_pass()
        is_nested = outer.id != torch_internals.backward_pass_id()
        if role == "input" and not is_nested:
            outer.note_mode(self, self.mode_log.find(node) in (None, training))
        elif role == "gradient":
            outer.require_same_mode(self)
        if not is_nested and peaks.data_ptr() != self.peaks.data_ptr():
            return peaks  # a rerun reads the newest, so the original forward pass saved these
        log = outer.reruns if is_nested else group.forward_log
        original = log.find(node, role == "gradient") or group.all_peaks()
        if role == "input":
            outer.reruns.note(original)
        return peaks if original is group.all_peaks() else original.get(self, peaks)

    def record(self, amax: Sequence[Tensor]) -> None:
        """Add an amax for each of `ROLES` to those that the running backward pass has seen."""
        seen = self.group.backward_pass().seen
        if self in seen:
            earlier, new = (_finite(torch.cat(list(each))) for each in (seen[self], amax))
            amax = torch.maximum(earlier, new).split(1)
        seen[self] = amax


class HistoryGroup:
    """The histories of one model.

    Attributes:
        group_name: That of the process group across which they agree, or None for all ranks.
        forward_log: The peaks that recent forward passes had.
        loaded: For `staleness`, what has been loaded since the last step, and by which call.
        stale: For `staleness`, the histories to empty as soon as a tensor is loaded.
    """

    def __init__(self, group_name: str | None = None) -> None:
        self.group_name = group_name
        self.histories: list[History] = []
        self.forward_log: ForwardLog[dict[History, Tensor]] = ForwardLog()
        self.loaded: dict[object, object] = {}
        self.stale: set[History] = set()
        self._running: Callable[[], BackwardPass | None] = lambda: None
        self.forget_table()
        self.forget_peaks()

    def __reduce__(self) -> tuple[Any, ...]:
        return HistoryGroup, (self.group_name,)

    def forget_table(self) -> None:
        """Note that a history has been added, replaced or moved."""
        self._table: Tensor | None = None  # all histories, which are views of it
        self._copy: tuple[Tensor, Any] | None = None  # peaks on their way to the host

    def forget_peaks(self) -> None:
        """Note that a history has other values."""
        self._peaks: dict[History, Tensor] | None = None

    def all_peaks(self) -> dict[History, Tensor]:
        """Each history's peaks. It is the same object until one of them changes."""
        if self._peaks is None:
            self._peaks = {history: history.peaks for history in self.histories}
        return self._peaks

    def backward_pass(self) -> BackwardPass:
        """The outermost running pass. Only autograd holds it, so a failure drops its values."""
        if (running := self._running()) is None or running.committed:
            if torch_internals.in_compiled_autograd():  # it never runs queued callbacks
                raise RuntimeError("delayed scaling does not work under compiled autograd")
            running = BackwardPass(self)
            self._running = weakref.ref(running)
            torch_internals.call_after_backward(running.commit)
        return running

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
        self.forget_peaks()
        self.loaded.clear()
        self._learn_which_are_filled(peaks)

    def _learn_which_are_filled(self, peaks: Tensor) -> None:
        """Copy the peaks to the host without waiting, until all are known to be positive.

        Until then, a GPU takes one more launch to measure each tensor, and gives the same bytes.
        """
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


class BackwardPass:
    """What one backward pass, with those nested in it, has seen so far.

    Attributes:
        seen: For each layer, a tensor of one amax for each of `ROLES`.
        reruns: The peaks of the forward passes that checkpointing has repeated within it.
    """

    def __init__(self, group: HistoryGroup) -> None:
        self.group, self.id, self.committed = group, torch_internals.backward_pass_id(), False
        self.reruns: ForwardLog[dict[History, Tensor]] = ForwardLog()
        self.seen: dict[History, Sequence[Tensor]] = {}
        self._has_same_mode: dict[History, bool] = {}

    def note_mode(self, history: History, is_same: bool) -> None:
        """Note whether a layer is rerun in its original mode.

        One match is enough, since a checkpointed function may itself call a layer in both modes.
        """
        self._has_same_mode[history] = is_same or self._has_same_mode.get(history, False)

    def require_same_mode(self, history: History) -> None:
        """Raise if the layer, whose gradients are now wanted, was rerun in the other mode."""
        if not self._has_same_mode.pop(history, True):
            raise RuntimeError(
                "delayed scaling cannot repeat a checkpointed forward pass in another mode: "
                "restore model.train() or model.eval() before the backward pass"
            )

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
                joined = _finite(joined)
                group = torch_internals.process_group(name) if name else None
                distributed.all_reduce(joined, distributed.ReduceOp.MAX, group)
            seen = joined.chunk(len(ROLES))
        self.group.advance(seen)


def refuse_capture(x: Tensor) -> None:
    """Histories are advanced from Python, which the replay of a CUDA graph does not run."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would replay stale delayed scales: use 'current'")


def require_unbatched(x: Tensor) -> None:
    """A history takes one amax from a step, and is no argument that a transform could follow."""
    if torch_internals.is_batched(x):
        raise TypeError(
            "an FP8 Linear with delayed scaling does not work inside vmap or another torch.func "
            "transform, nor with batched gradients: use 'current'"
        )


def history_of(handle: Tensor | None) -> History | None:
    """The history that has this handle, unless its layer is gone."""
    return None if handle is None else _BY_HANDLE.get(int(handle))
