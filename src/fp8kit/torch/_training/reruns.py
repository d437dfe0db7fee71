"""Finds the state that a forward pass ran with, when activation checkpointing runs it again.

Other backward passes may have advanced the histories since then, as in a pipeline. Checkpointing
does not say which forward pass it repeats. But autograd numbers its nodes in the order in which it
makes them, so the number of the node that asks for the rerun dates the original.

Each thread counts its own nodes, and a GPU runs backward passes in another thread than forward
passes. So a model has one log of ordinary forward passes, and each backward pass has one of its
reruns. A node is looked up in the log of the pass that made it.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fp8kit._backends.libraries import torch_internals

_State = TypeVar("_State")
_KEPT_STATES = 64


@dataclass(slots=True)
class _Span(Generic[_State]):
    """The numbers of the nodes from the first layer that ran with a state to the last."""

    first: int
    last: int
    state: _State


class ForwardLog(Generic[_State]):
    """The states that recent forward passes ran with."""

    def __init__(self) -> None:
        self._spans: deque[_Span[_State]] = deque(maxlen=_KEPT_STATES)

    def note(self, state: _State) -> None:
        """Note that a layer is running its forward pass with this state."""
        spans, newest = self._spans, torch_internals.next_node_number() - 1
        if spans and newest < spans[-1].last:  # another thread, whose numbers do not compare
            spans.clear()
        if spans and spans[-1].state is state:
            spans[-1].last = newest
        else:
            first = newest if torch_internals.in_function_forward() else newest + 1
            spans.append(_Span(first, newest, state))

    def find(self, node: Any, is_gradient: bool = False) -> _State | None:
        """The state of the forward pass that made a node, or None if nothing has been noted.

        `is_gradient` says that the node asks for a layer's gradients, and not for a rerun.
        """
        number, later = torch_internals.node_number(node), None
        for span in reversed(self._spans):
            if span.first <= number:
                # Between two spans, a reentrant checkpoint's node was made before its layers.
                # Any other node that asks, such as a non-reentrant one's last, was made after.
                is_between = number > span.last and not is_gradient
                if later and is_between and torch_internals.in_function_backward(node):
                    return later.state
                return span.state
            later = span
        if len(self._spans) == _KEPT_STATES:
            raise RuntimeError(
                f"delayed scaling cannot repeat a forward pass after more than {_KEPT_STATES} "
                "training steps: run its backward pass sooner, or use 'current'"
            )
        return later.state if later else None
