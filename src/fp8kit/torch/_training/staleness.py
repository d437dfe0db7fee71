"""Empties the histories that `load_state_dict` has made stale.

New values for any of a model's tensors change what its layers see, so they make every history
stale, except those that come from the same checkpoint. A checkpoint may arrive in any order and in
several calls, as weights, shards and a scaling state. It gives each tensor and each history once,
so a second value for one of them starts the next checkpoint. So does a training step.
"""

import functools
from typing import Any

from torch import nn

from fp8kit._backends.libraries.torch_internals import buffers_of, parameters_of
from fp8kit.torch._training.history import History, HistoryGroup


def follow_loads(module: nn.Module, group: HistoryGroup) -> None:
    """Have a module that is no FP8 layer, such as an embedding, report when it is loaded."""
    if group.histories and (parameters_of(module) or buffers_of(module)):
        hook = functools.partial(note_tensors, group)
        module.register_load_state_dict_pre_hook(hook)


def note_tensors(
    group: HistoryGroup, module: nn.Module, state: dict[str, Any], prefix: str, *others: object
) -> None:
    """A `load_state_dict` pre-hook. Its last argument is one list throughout a call."""
    for name in (*parameters_of(module), *buffers_of(module)):
        if prefix + name in state:
            _note(group, (id(module), name), others[-1])
            while group.stale:
                group.stale.pop().clear()


def note_history(history: History, call: object) -> None:
    """Note that a history has been loaded. `call` is any object that stands for the call."""
    _note(history.group, history, call)
    history.group.stale.discard(history)


def _note(group: HistoryGroup, part: object, call: object) -> None:
    if not group.loaded or group.loaded.get(part, call) is not call:  # the next checkpoint starts
        group.loaded = {each: by for each, by in group.loaded.items() if by is call}
        group.stale = {history for history in group.histories if history not in group.loaded}
    group.loaded[part] = call
