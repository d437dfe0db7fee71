"""Builds a class's `Inventory` from the installed transformers. Importing this imports torch.

One config shows only one form of a model. `constructors.py` says what each attribute depends on.
"""

import ast
import copy
import itertools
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
    SOME,
    TOGETHER,
    UNIFORM,
    UNSEEN,
    VARIES,
)
from fp8kit.checkpoint._model.layout import template

_DEPTH = re.compile(r"(layers?|depth|blocks)$")
_KINDS = re.compile(r"layer_types|layers_block_type")
_FEW_LAYERS = 3  # a list this short may equal a setting by chance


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
    if not origin:
        return VARIES, None
    call, causes = origin.sole_call(type(module)), origin.causes - fixed
    if not causes and (call or (isinstance(module, PreTrainedModel) and origin.calls)):
        return ALWAYS, call
    if origin.is_always_built and _has_matrix(module):  # another norm may have no tensors at all
        return SOME, None
    return UNIFORM if causes == {"config"} else VARIES, call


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
    """The config's key for the length of each list of layers."""
    lengths = _lengths(model)
    return _counts_by_likeness(model, lengths) | _counts_by_trial(model, lengths)


def _counts_by_trial(model: PreTrainedModel, lengths: dict[str, int]) -> dict[str, str]:
    """Gives each setting that may be a depth a value of its own, and sees which lists follow."""
    config = copy.deepcopy(model.config)
    changes: dict[tuple[int, int], str] = {}
    for start, part in _configs(config):
        for name, value in list(vars(part).items()):
            if type(value) is int and _DEPTH.search(name) and value in lengths.values():
                others = itertools.chain(range(2, value), itertools.count(value + 1))
                vars(part)[name] = changed = next(n for n in others if (value, n) not in changes)
                changes[value, changed] = start + name
    try:
        with torch.device("meta"):
            after = _lengths(type(model)(config)) if changes else {}
    except Exception:  # its depth must agree with other settings
        return {}
    pairs = {path: (length, after.get(path, 0)) for path, length in lengths.items()}
    return {path: changes[pair] for path, pair in pairs.items() if pair in changes}


def _counts_by_likeness(model: PreTrainedModel, lengths: dict[str, int]) -> dict[str, str]:
    """Settings of a list's own config that equal its length, or list as many kinds of layer."""
    keys = {id(config): key for key, config in _configs(model.config)}
    found: dict[str, str] = {}
    for path, length in lengths.items():
        parents = (model.get_submodule(path[: dot.start()]) for dot in re.finditer(r"\.", path))
        config = [model.config, *(m.config for m in parents if isinstance(m, PreTrainedModel))][-1]
        start, settings = keys.get(id(config), "?"), vars(config)
        if template(path) == path and length > _FEW_LAYERS:
            depths = [name for name, v in settings.items() if _DEPTH.search(name) and v == length]
            kinds = (name for name, v in settings.items() if _KINDS.fullmatch(name) and v)
            names = depths if len(depths) == 1 else [n for n in kinds if len(settings[n]) == length]
            found |= {path: start + names[0]} if names else {}
        stages = {
            int(re.findall(r"\d+", other)[-1]): n
            for other, n in lengths.items()
            if template(other) == template(path) != path
        }
        if len({*stages.values()}) > 1 and stages == dict(enumerate(settings.get("depths") or ())):
            found[path] = f"{start}depths.#"
    return found
