"""The private names that users' pickles and exported programs hold, and what they mean today.

A pickle names each class and function by its path. When one moves, change the right side of its
rows and add a row for the new path. Never remove a row that a release has had.
"""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from fp8kit._backends.libraries.torch_internals import signature_of
from fp8kit._bridges import torch_ops  # noqa: F401  # registers the ops of `_RENAMED_OPS`

# The path in a pickle, and the object's path today. Both are within `fp8kit.torch`.
STORED_PATHS = {
    "_activations:Activations": "_model.linear:InputRule",
    "_history:History": "_training.history:History",
    "_history:HistoryGroup": "_training.history:HistoryGroup",
    "_history:Ledger": "_training.history:HistoryGroup",
    "_loading.build:_refuse_saving": "_model.build:_refuse_saving",
    "_loading.cache:_Hook": "_model.cache:_Hook",
    "_loading.cache:_Round": "_model.cache:_Round",
    "_loading.experts:Experts": "_model.experts:Experts",
    "_loading.experts:_load_adapters": "_model.adapters:retired_hook",
    "_loading.linear:FrozenLinear": "_model.linear:FrozenLinear",
    "_model.adapters:retired_hook": "_model.adapters:retired_hook",
    "_model.adapters.hooks:_load_in_transformers": "_model.adapters.hooks:_load_in_transformers",
    "_model.adapters.hooks:_save_in_transformers": "_model.adapters.hooks:_save_in_transformers",
    "_model.build:_refuse_saving": "_model.build:_refuse_saving",
    "_model.build:_resize_if_named": "_model.build:_resize_if_named",
    "_model.cache:_Hook": "_model.cache:_Hook",
    "_model.cache:_Round": "_model.cache:_Round",
    "_model.experts:Experts": "_model.experts:Experts",
    "_model.experts:_load_adapters": "_model.adapters:retired_hook",
    "_model.inputs:_rounded": "_model.inputs:_rounded",
    "_model.linear:FrozenLinear": "_model.linear:FrozenLinear",
    "_training.experts:forward": "_training.experts:forward",
    "_training.gathering:Gathered": "_training.gathering:Gathered",
    "_training.gathering:_save_plain": "_training.gathering:_save_plain",
    "_training.history:History": "_training.history:History",
    "_training.history:HistoryGroup": "_training.history:HistoryGroup",
    "_training.staleness:InputRecords": "_training.staleness:InputRecords",
    "_training.staleness:_before_loading": "_training.staleness:_before_loading",
    "_training.state:_load_history": "_training.state:_load_history",
    "_training.state:_save_history": "_training.state:_save_history",
    "_training.tensor_scales:TensorScales": "_training.tensor_scales:TensorScales",
}

# The name of an op in an exported program, and its name today.
_RENAMED_OPS = {
    "matmul_in_full": "matmul_with_tensor_scales",
    "quantize_in_full": "quantize_with_tensor_scale",
}

_PACKAGE = "fp8kit.torch."


class _Finder:
    """Imports each module that a stored name has moved out of, even if the module is gone."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE):
            return None
        moved = (_PACKAGE + stored for stored, today in STORED_PATHS.items() if stored != today)
        if not any(each.startswith((f"{name}:", f"{name}.")) for each in moved):
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None) or ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    """Makes a module that looks missing names up in the table. Its own loader, if any, fills it."""

    def __init__(self, own: Loader | None) -> None:
        self._own = own

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module, spec.loader = ModuleType(spec.name), self._own or self
        vars(module)["__getattr__"] = functools.partial(_moved_object, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def _moved_object(module: str, name: str) -> object:
    stored = f"{module.removeprefix(_PACKAGE)}:{name}"
    if STORED_PATHS.get(stored, stored) == stored:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_PACKAGE + STORED_PATHS[stored])


sys.meta_path.insert(0, _Finder())
for _stored, _today in _RENAMED_OPS.items():
    _op = getattr(torch.ops.fp8kit, _today).default
    torch.library.define(f"fp8kit::{_stored}", signature_of(_op))
    torch.library.impl(f"fp8kit::{_stored}", "CompositeImplicitAutograd", _op)
