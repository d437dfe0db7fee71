"""The paths that stored pickles name, and the objects that they stand for today."""

import pkgutil
import sys
import types

_MOVED = {
    "_activations:Activations": "_model.linear:InputRule",
    "_loading.build:_refuse_saving": "_model.build:_refuse_saving",
    "_loading.cache:_Hook": "_model.cache:_Hook",
    "_loading.cache:_Round": "_model.cache:_Round",
    "_loading.experts:Experts": "_model.experts:Experts",
    "_loading.experts:_load_adapters": "_model.experts:_load_adapters",
    "_loading.linear:FrozenLinear": "_model.linear:FrozenLinear",
}


class _OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        key = f"{self.__name__.removeprefix('fp8kit.torch.')}:{name}"
        if key not in _MOVED:
            raise AttributeError(name)
        return pkgutil.resolve_name(f"fp8kit.torch.{_MOVED[key]}")


for _path in ("_loading", *(key.partition(":")[0] for key in _MOVED)):
    sys.modules[f"fp8kit.torch.{_path}"] = _OldModule(f"fp8kit.torch.{_path}")
