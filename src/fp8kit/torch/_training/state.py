"""Saves and restores what delayed scaling has learnt, in `state_dict` or beside it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fp8kit._backends.libraries.torch_internals import WRAPPER_NAMES, was_written_to
from fp8kit._spec.messages import and_more
from fp8kit.torch._training import staleness
from fp8kit.torch._training.history import History
from fp8kit.torch._training.linear import Linear

_VERSION = 1
# The key in `state_dict`. Distributed checkpoints look for an attribute of this name.
_KEY = "amax_history"
# For each tensor that `state_dict` has given under that key, the handle of its history.
_SOURCES: Any = WeakIdKeyDictionary()


def scaling_state(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's amax histories, for `torch.save`. Other recipes have none.

    It is `{"version": 1, "amax": {layer name: tensor}}`. A tensor has rows for the input, the
    weight and the gradient, newest first, with zeros in the places that are not yet filled.

    >>> scaling_state(nn.Sequential(Linear(4, 8, recipe="delayed")))["amax"]["0"].shape
    torch.Size([3, 1024])
    """
    found = _histories(model).items()
    amax = {name: history.amax.to("cpu", copy=True) for name, history in found}
    return {"version": _VERSION, "amax": amax}


def load_scaling_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Restore what `scaling_state` gave. If it does not fit, nothing changes.

    >>> saved = scaling_state(Linear(4, 8, recipe="delayed"))
    >>> load_scaling_state(Linear(4, 8, recipe="delayed"), saved)
    """
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is no scaling state: pass what scaling_state(model) returned")
    if state["version"] != _VERSION:
        raise ValueError(
            f"the scaling state has version {state['version']!r}, and this fp8kit reads "
            f"{_VERSION}: upgrade fp8kit"
        )
    histories, amax = _histories(model), state.get("amax", {})
    for names, problem in (
        (histories.keys() - amax.keys(), "the state has no history for"),
        (amax.keys() - histories.keys(), "the model has no layer with delayed scaling named"),
    ):
        if names:
            raise ValueError(f"{problem} {and_more([*map(repr, sorted(names))])}")
    for name, history in histories.items():
        _require_history(name, amax[name], history)
    call = object()
    for name, history in histories.items():
        history.restore(amax[name])
        staleness.note_history(history, call)


def set_persistent(layer: Any, persistent: bool) -> None:
    """Choose whether a layer's `state_dict` holds its history."""
    if layer._persistent is None and persistent:
        layer.register_state_dict_post_hook(_save_history)
        layer.register_load_state_dict_pre_hook(_load_history)
    if layer._persistent is not None or persistent:
        layer._persistent = persistent


@torch.inference_mode(False)
def _save_history(layer: Linear, state: dict[str, Any], prefix: str, _: object) -> None:
    if layer._persistent and (history := layer._history):
        state[prefix + _KEY] = values = history.amax.clone()
        _SOURCES[values] = history.handle


def _load_history(layer: Linear, state: dict[str, Any], prefix: str, *others: object) -> None:
    if layer._persistent and (history := layer._history) and prefix + _KEY in state:
        values = state.pop(prefix + _KEY)
        _require_history(prefix[:-1], values, history)
        if _SOURCES.get(values) is history.handle and not was_written_to(values):
            return  # left over from this model's `state_dict`, whose weights may have been replaced
        history.restore(values)
        staleness.note_history(history, others[-1])


def _require_history(name: str, values: object, history: History) -> None:
    shape = tuple(history.amax.shape)
    if not isinstance(values, torch.Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, torch.Tensor) else type(values)
        raise ValueError(f"the history of {name!r} must be a {shape} tensor; got {found}")
    if not (values.float().isfinite() & (values >= 0)).all():
        raise ValueError(f"the history of {name!r} holds a negative value, Inf or NaN")


def _histories(module: nn.Module) -> dict[str, History]:
    """Each history by its layer's name without wrappers, so that a state fits another run."""
    wrappers = {
        f"{name}.module".lstrip(".")
        for name, each in module.named_modules()
        if isinstance(each, nn.parallel.DistributedDataParallel)
    }
    found = {}
    for name, layer in module.named_modules():
        if isinstance(layer, Linear) and layer._history is not None:
            parts = name.split(".")
            kept = (p for i, p in enumerate(parts, 1) if ".".join(parts[:i]) not in wrappers)
            found[".".join(part for part in kept if part not in WRAPPER_NAMES)] = layer._history
    return found
