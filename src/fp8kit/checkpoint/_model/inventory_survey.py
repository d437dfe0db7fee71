"""Builds a class's `Inventory` from the installed transformers. Importing this imports torch.

One config shows only one form of a model. `constructors.py` says what each attribute depends on.
"""

import ast
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fp8kit._backends.libraries.torch_internals import buffers_of, children_of, parameters_of
from fp8kit.checkpoint._model.constructors import Origin, Origins, fixed_arguments
from fp8kit.checkpoint._model.inventory import (
    ALWAYS,
    COUNT,
    ITEMS,
    NUMBER,
    PART,
    TOGETHER,
    UNIFORM,
    UNSEEN,
    VARIES,
)
from fp8kit.checkpoint._model.layout import template

_FEW_LAYERS = 4  # a list this short may equal a setting by chance


def take_inventory(
    model: PreTrainedModel, origins: Origins, pairs: dict[str, str], ties_head: bool
) -> dict[str, Any]:
    """The fields of an `Inventory`. `pairs` are the tensors that may be tied."""
    shared: dict[object, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shared.setdefault(id(parameter), []).append(name)
    groups = {name: {*names} for names in shared.values() for name in names if len(names) > 1}
    for pair in pairs.items():
        joined = {*pair}.union(*(groups.get(name, ()) for name in pair))
        groups |= dict.fromkeys(joined, joined)
    # Which numbered layers share a tensor depends on the config.
    numbered = {n for n, group in groups.items() if any(template(m) != m for m in group)}
    builder = _Builder(model, origins, {*map(template, numbered)})
    root = builder.node(model, "", "", None)
    ties = sorted({tuple(sorted(group)) for name, group in groups.items() if name not in numbered})
    return {"nodes": builder.nodes, "root": root, "ties": ties, "ties_head": ties_head}


class _Builder:
    def __init__(self, model: PreTrainedModel, origins: Origins, optional: set[str]) -> None:
        self.nodes: list[dict[str, Any]] = []
        self._origins, self._optional = origins, optional
        self._saved, self._counts = set(model.state_dict()), _counts(model)
        self._configs = {id(config): key for key, config in _configs(model.config)}
        self._ignored = list(model._keys_to_ignore_on_load_missing or ())

    def node(self, module: nn.Module, path: str, scope: str, call: ast.Call | None) -> int:
        """The number of a module's node.

        `scope` starts the keys of the config that the module goes by. `call` is what built it, if
        that builds the same class under every config.
        """
        node: dict[str, Any] = {}
        if isinstance(module, PreTrainedModel) and path and not call:
            key = self._configs.get(id(module.config), "?")
            if key != scope:
                node[PART] = [key.removeprefix(scope).rstrip("."), module.config.model_type]
                scope = key
        fixed = fixed_arguments(call, type(module))
        # Classes are told apart by their matrices, so another kind of norm may lack a vector.
        is_sure = call or _has_matrix(module)
        tensors = [*parameters_of(module), *buffers_of(module)]
        for name in (name for name in tensors if path + name in self._saved):
            mark = self._tensor_mark(module, name, path, fixed)
            node[(UNIFORM if mark == ALWAYS and not is_sure else mark) + name] = None
        items: list[int] = []
        branches: dict[str, list[str]] = {}
        for name, child in children_of(module).items():
            origin, child = (
                self._origins.get((module, name)),
                nn.Module() if child is None else child,
            )
            mark, child_call = _module_mark(origin, child, fixed)
            number = self.node(child, f"{path}{name}.", scope, child_call)
            if NUMBER.fullmatch(name):
                items.append(number)
            elif self.nodes[number]:
                node[mark + name] = number
                is_solid = _has_matrix(child) or ALWAYS + "weight" in self.nodes[number]
                if mark != ALWAYS and origin and origin.branch and child_call and is_solid:
                    branches.setdefault(origin.branch, []).append(name)
        if together := [names for names in branches.values() if len(names) > 1]:
            node[TOGETHER] = together
        if any(self.nodes[number] for number in items):
            node[ITEMS], count = sorted(set(items)), self._counts.get(path, "")
            if isinstance(module, nn.ModuleList) and all(self.nodes[number] for number in items):
                node[COUNT] = count.removeprefix(scope) if count.startswith(scope) else ""
        origins = (self._origins.get((module, name)) for name in (*children_of(module), *tensors))
        optional = (each for origin in origins if origin for each in origin.optional.items())
        others = {name for name, causes in optional if causes - fixed}
        if node and (unseen := sorted(others - {key[1:] for key in node})):
            node[UNSEEN] = unseen
        if node not in self.nodes:
            self.nodes.append(node)
        return self.nodes.index(node)

    def _tensor_mark(self, module: nn.Module, name: str, path: str, fixed: set[str]) -> str:
        is_ignored = any(re.search(pattern, path + name) for pattern in self._ignored)
        if is_ignored or template(path + name) in self._optional:
            return VARIES
        if (parameter := parameters_of(module).get(name)) is None:  # a model can make its buffers
            return UNIFORM
        if name == "weight" and parameter.ndim > 1:
            return ALWAYS
        if not (origin := self._origins.get((module, name))):
            return VARIES
        if any(re.search("layer|idx|index", cause) for cause in origin.causes - fixed):
            return VARIES
        return UNIFORM if origin.causes - fixed else ALWAYS


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())


def _module_mark(
    origin: Origin | None, module: nn.Module, fixed: set[str]
) -> tuple[str, ast.Call | None]:
    """A child's mark, and the call that built it if no config would build another class."""
    if not origin or origin.causes - fixed - {"config"}:
        mark = VARIES
    else:
        mark = UNIFORM if origin.causes - fixed else ALWAYS
    call = origin.sole_call(type(module)) if origin else None
    # An Auto class gives some model. Any other unnamed class may have no tensors at all.
    is_model = isinstance(module, PreTrainedModel) and origin and origin.calls
    return (VARIES if mark == ALWAYS and not (call or is_model) else mark), call


def _configs(config: PreTrainedConfig, key: str = "") -> Iterator[tuple[str, PreTrainedConfig]]:
    """A config and its parts, each with how its keys start."""
    yield key, config
    for name, part in vars(config).items():
        if isinstance(part, PreTrainedConfig):
            yield from _configs(part, f"{key}{name}.")


def _lengths(model: nn.Module) -> dict[str, int]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.": len(each) for path, each in modules if isinstance(each, nn.ModuleList)}


def _counts(model: PreTrainedModel) -> dict[str, str]:
    """The config's key for the length of each list of layers, found by changing such settings."""
    lengths, config = _lengths(model), copy.deepcopy(model.config)
    changes: dict[tuple[int, int], str] = {}
    for start, part in _configs(config):
        for name, value in list(vars(part).items()):
            if type(value) is int and re.search(r"(layers?|depth|blocks)$", name):
                free = (n for n in range(1, value + 9) if n != value and (value, n) not in changes)
                if value in lengths.values():
                    vars(part)[name] = changed = next(free)
                    changes[value, changed] = start + name
    try:
        with torch.device("meta"):
            after = _lengths(type(model)(config)) if changes else {}
    except Exception:  # its depth must agree with other settings, so a clear likeness has to do
        likely = {value: changed for value, changed in changes if value > _FEW_LAYERS}
        likely = {v: n for v, n in likely.items() if [value for value, _ in changes].count(v) == 1}
        after = {path: likely.get(n, 0) for path, n in lengths.items() if template(path) == path}
    pairs = {path: (length, after.get(path, 0)) for path, length in lengths.items()}
    return {path: changes[pair] for path, pair in pairs.items() if pair in changes}
