"""Scales for the keys and values that attention caches."""

import functools

import torch
from torch import Tensor

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint import CheckpointError
from fp8kit.torch._calibration.static_scales import fp8_scale
from fp8kit.torch._model import cache
from fp8kit.torch._model.simulated import SimulatedModel


class CacheWatch:
    """Notes the largest keys and values of each attention module, from now on."""

    def __init__(self, model: SimulatedModel) -> None:
        modules = cache.attention_modules(model.module, model.linears)
        if not (modules and model.is_decoder):
            raise CheckpointError(
                "`kv_cache` is for a causal language model with an attention cache; "
                f"got a {type(model.module).__name__}"
            )
        self.names = [f"{name}.{part}_scale" for name in modules for part in "kv"]
        self._maxima: dict[str, Tensor] = {}
        self._rounding: dict[str, Tensor] = {}
        for name, module in modules.items():
            cache.intercept(module, functools.partial(self._note, name))

    def scales(self) -> dict[str, float]:
        if unseen := [name for name in self.names if name not in self._maxima]:
            raise CheckpointError(f"nothing was cached for {and_more(unseen)}: drop `kv_cache`")
        return {
            name: fp8_scale(f"what {name} scales", float(self._maxima[name])) for name in self.names
        }

    def _note(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._rounding:
            of_keys, of_values = (self._rounding[f"{module}.{part}_scale"] for part in "kv")
            return cache.rounded(keys, of_keys), cache.rounded(values, of_values)
        for name, x in ((f"{module}.k_scale", keys), (f"{module}.v_scale", values)):
            amax = x.abs().max()
            self._maxima[name] = torch.maximum(amax, self._maxima.get(name, amax))
        return keys, values
