"""What a class's tensors are, from models that are built on the meta device."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

from fp8kit.checkpoint._model.diffusers import Kind, block_of
from fp8kit.checkpoint._model.layout import template

from diffusers_survey import tiny

# Methods that build or rebuild a model, and do not run it.
_SETS_UP = re.compile(r"init|fuse_|reset|^from_|^load_|^set_")
_READ = re.compile(r"self\.([\w.]+)\.weight\b(?!\.(?:dtype|device|shape|size))")
_KINDS: tuple[Kind, ...] = ("linear", "read", "embedding", "other")  # a later one wins
_MAY_BE_A_SIZE = re.compile(r"(dim|dim_in|channels|size|embeds|_t5)$")


def describe(kind: Any) -> dict[str, Any]:
    """The fields of `ModelClass`, but for `runs`. There are none if it cannot be built."""
    small = tiny.config_of(kind) if tiny.is_denoiser(kind) else {}
    changes = list(_changes(kind, small)) if small else []
    modules: dict[str, Kind] = {}
    models: list[set[str]] = []
    counts: dict[str, str] = {}
    for config in ({}, *([small] if small else []), *(small | change for change in changes)):
        if (model := _built(kind, config)) is None:
            continue
        models.append(set(model.state_dict()))
        for name, found in _matrices(model):
            modules[name] = max(found, modules.get(name, found), key=_KINDS.index)
        # A setting counts a list if it equals its length in every model that has the list.
        for start, blocks in _lists(models[-1]).items():
            fitting = {k for k, v in model.config.items() if type(v) is int and v == len(blocks)}
            counts[start] = " ".join(fitting & set(counts.get(start, " ".join(fitting)).split()))
    if not models:
        return {}
    lists = [_lists(names) for names in models]
    always = set.intersection(*map(set, lists))
    # A list that has one length in all models may equal a setting by chance.
    counted = [s for s in sorted(always) if len({len(each[s]) for each in lists}) > 1]
    uneven = {s for x in lists for s, blocks in x.items() if len({*map(frozenset, blocks)}) > 1}
    float32 = kind._keep_in_fp32_modules or []
    is_varied = bool(changes)  # one configuration does not show what all of them have
    fields = {
        "modules": dict(sorted(modules.items())),
        "float32": [float32] if isinstance(float32, str) else list(float32),
        "needs": is_varied and sorted(n for n in set.intersection(*models) if not block_of(n)),
        "counts": is_varied and {s: counts[s] for s in counted if counts[s].isidentifier()},
        "even": is_varied and sorted(counts.keys() - uneven),
    }
    return {key: value for key, value in fields.items() if value or key == "modules"}


def _changes(kind: Any, small: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One setting at a time: each switch is flipped, each open size given, and each list grown."""
    yield from tiny.VARIANTS.get(kind.__name__, ())
    for name, value in (tiny.defaults(kind) | small).items():
        if isinstance(value, bool):
            yield {name: not value}
        elif value is None and _MAY_BE_A_SIZE.search(name):
            yield {name: tiny.WIDTH}
        elif type(value) is int and re.search("layers$|blocks$|depth$", name):
            yield {name: value + 3}


def _built(kind: Any, config: dict[str, Any]) -> Any:
    with contextlib.suppress(Exception), torch.device("meta"):  # settings may rule each other out
        return kind(**config)
    return None


def _lists(names: set[str]) -> dict[str, list[set[str]]]:
    """Each list of blocks, with the names of the tensors in each block."""
    lists: dict[str, dict[int, set[str]]] = {}
    for start, number, rest in filter(None, map(block_of, names)):
        lists.setdefault(start, {}).setdefault(number, set()).add(rest)
    return {start: list(blocks.values()) for start, blocks in lists.items()}


def _matrices(model: Any) -> Iterator[tuple[str, Kind]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    read = {
        f"{name}.{attribute}".lstrip(".")
        for name, module in modules.items()
        for attribute in _read_attributes(type(module))
    }
    for name, module in modules.items():
        weight = module._parameters.get("weight", module._buffers.get("weight"))
        if weight is None or weight.dim() != 2:
            continue
        if isinstance(module, torch.nn.Linear):
            is_plain = type(module).forward is torch.nn.Linear.forward
            yield template(name), "linear" if is_plain and name not in read else "read"
        else:
            yield template(name), "embedding" if isinstance(module, torch.nn.Embedding) else "other"


@functools.cache
def _read_attributes(kind: type) -> set[str]:
    """Each `x` for which a method uses the values of `self.x.weight`."""
    read = {"out_proj"} if issubclass(kind, torch.nn.MultiheadAttention) else set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("diffusers.")):
        for name, method in vars(base).items():
            if inspect.isfunction(method) and not _SETS_UP.search(name):
                read.update(_READ.findall(_source_of(method)))
    return read


_source_of = functools.cache(inspect.getsource)
