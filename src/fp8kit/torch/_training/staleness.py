"""Empties the histories, and the records of inputs, that `load_state_dict` has made stale.

New values for any of a model's tensors change what its layers see, so they make every history
stale, except those that come from the same checkpoint. A checkpoint may arrive in any order and in
several calls, as weights, shards and a scaling state. It gives each tensor and each history once,
so a second value for one of them starts the next checkpoint. So does a training step.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fp8kit._backends.libraries.torch_internals import buffers_of, parameters_of
from fp8kit.torch._training.history import History, HistoryGroup
from fp8kit.torch._training.tensor_scales import TensorScales

# The attribute of a module that lists the groups to tell when it is loaded. Pickles hold it.
_GROUPS = "_fp8kit_history_groups"


class InputRecords:
    """Those of one model. No checkpoint holds them, so every load empties them all."""

    def __init__(self, records: Iterable[TensorScales]) -> None:
        self.records = [each for each in records if each.input_amax is not None]
        self._call: object = None

    def forget(self, call: object) -> None:
        """Empty them, once for each `load_state_dict`."""
        if call is not self._call:
            self._call = call
            for record in self.records:
                record.forget_inputs()


def follow_loads(
    model: nn.Module, group: HistoryGroup, replaced: set[History | None], inputs: InputRecords
) -> None:
    """Have each module report its loads to new groups, and not to those that they replace."""

    def is_in_use(each: HistoryGroup | InputRecords) -> bool:
        if isinstance(each, InputRecords):
            return bool(each.records)
        return not replaced.issuperset(each.histories)

    for module in model.modules():
        groups = (*vars(module).get(_GROUPS, ()), group, inputs)
        _report_to(module, list(filter(is_in_use, groups)))


def _report_to(module: nn.Module, groups: list[HistoryGroup | InputRecords]) -> None:
    if groups and _GROUPS not in vars(module):
        module.register_load_state_dict_pre_hook(_before_loading)
    if groups or _GROUPS in vars(module):
        vars(module)[_GROUPS] = list(dict.fromkeys(groups))


def _before_loading(module: nn.Module, *arguments: Any) -> None:
    groups = vars(module)[_GROUPS]
    for child in module.children():  # some may be newer than `convert`, as LoRA adapters are
        _report_to(child, [*vars(child).get(_GROUPS, ()), *groups])
    for group in groups:
        note_tensors(group, module, *arguments)


def note_tensors(
    group: HistoryGroup | InputRecords,
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    *others: object,
) -> None:
    """Note which of a module's own tensors are being loaded, given a pre-hook's arguments."""
    call = others[-1]  # the list of errors, which is one object throughout a `load_state_dict`
    for name in (*parameters_of(module), *buffers_of(module)):
        if prefix + name not in state:
            continue
        if isinstance(group, InputRecords):
            group.forget(call)
        else:
            _note(group, (id(module), name), call)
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
