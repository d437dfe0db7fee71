"""Runs several forward passes side by side, stopping all of them at each layer.

A layer can then see all of its inputs at once, whatever the model's code looks like. Each pass has
a thread, only so that it can be suspended: no two threads ever run at the same time.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Call(NamedTuple):
    """A pass waits for the output of this layer, which it will add to `stream` if there is one."""

    layer: str
    input: Tensor
    stream: Tensor | None


class _Abandoned(BaseException):
    """Unwinds a pass that will get no answer."""


class Lockstep:
    """Within a `with` block, `waiting` has the call of each unfinished pass, by its number."""

    def __init__(self, passes: Sequence[Callable[[], object]]) -> None:
        self.waiting: dict[int, Call] = {}
        self._answers: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in passes]
        self._stops: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()
        self._own = threading.local()
        self._threads = [
            threading.Thread(target=self._run, args=each, daemon=True) for each in enumerate(passes)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for answers in self._answers:
            answers.put(_Abandoned)
        for thread in self._threads:
            thread.join()

    def start(self) -> None:
        """Run each pass up to its first call."""
        for number in range(len(self._threads)):
            self.answer(number, None)

    def call(self, call: Call) -> Tensor:
        """Inside a pass, wait for a layer's output."""
        self._stops.put(call)
        return self._next_answer()

    def answer(self, number: int, output: Tensor | None) -> None:
        """Give a pass its output, and run it up to its next call or to its end."""
        self.waiting.pop(number, None)
        self._answers[number].put(output)
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        if stop is not None:
            self.waiting[number] = stop

    def _next_answer(self) -> Tensor:
        output: Tensor | type[_Abandoned] = self._own.answers.get()
        if isinstance(output, type):
            raise output
        return output

    def _run(self, number: int, forward: Callable[[], object]) -> None:
        self._own.answers = self._answers[number]
        try:
            self._next_answer()
            with torch.no_grad():
                forward()
        except BaseException as error:
            self._stops.put(error)
        else:
            self._stops.put(None)
