"""Scales for the keys and values that attention caches.

They follow what vLLM and SGLang do with them:

- A layer that shares an earlier layer's cache reads it under its own scales, which are 1 if the
  checkpoint has none. So it gets a copy of the earlier layer's.
- Latent attention caches the latent and the rotary key as one row, under `k_scale`. A server
  without kernels for that caches each head's keys and values instead. One number covers all four,
  and is stored as both scales, since some kernels read the row's values under `v_scale`.
- Queries are not covered. Without a `q_scale`, vLLM quantizes them under a scale of 1, although
  its warning says that it takes `k_scale`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint import CheckpointError
from fp8kit.torch._calibration.static_scales import fp8_scale
from fp8kit.torch._model import cache
from fp8kit.torch._model.simulated import SimulatedModel

_TRIAL_TOKENS = 8


class CacheWatch:
    """Notes the largest keys and values of each attention module, from now on.

    It first runs a few tokens, which do not count, to learn who writes and who reads each cache.

    Attributes:
        names: Those of the scales that `scales` will give.
    """

    def __init__(self, model: SimulatedModel) -> None:
        modules = _caching_modules(model)
        self._trial: _Trial | None = _Trial()
        self._maxima: dict[str, Tensor] = {}
        for name, module in modules.items():
            cache.intercept(module, functools.partial(self._note_cached, name))
        writers = self._trial.find_writers(model, modules)
        self._trial = None

        # For each scale, the maximum that it comes from. Several scales may share one.
        self._sources: dict[str, str] = {}
        for name, module in modules.items():
            expansion = cache.latent_expansion(module)
            for part in "kv":
                shared = part if expansion is None else "k"
                self._sources[f"{name}.{part}_scale"] = f"{writers[name]}.{shared}_scale"
            if expansion is not None:
                expansion.register_forward_hook(functools.partial(self._note_expanded, name))
        self.names = list(self._sources)

    def scales(self) -> dict[str, float]:
        """The scales that cover all that the model has run on."""
        return {
            name: fp8_scale(f"what {name} scales", float(self._maxima[source]))
            for name, source in self._sources.items()
        }

    def _note_cached(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._trial is not None:
            self._trial.written.append((module, keys))
        else:
            self._note(f"{module}.k_scale", keys)
            self._note(f"{module}.v_scale", values)
        return keys, values

    def _note_expanded(
        self, module: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        self._note(f"{module}.k_scale", inputs[0])  # some models cache only what it expands to
        self._note(f"{module}.k_scale", output)

    def _note(self, scale: str, x: Tensor) -> None:
        if x.numel():  # latent attention may have no rotary key
            source, amax = self._sources[scale], x.detach().abs().max()
            self._maxima[source] = torch.maximum(amax, self._maxima.get(source, amax))


def _caching_modules(model: SimulatedModel) -> dict[str, nn.Module]:
    """The modules that need scales, by their names in the checkpoint."""
    paths = {m: path for path, m in model.module.named_modules() if cache.can_cache_keys(m)}
    if not (paths and model.is_decoder):
        raise CheckpointError(
            "`kv_cache` is for a causal language model with an attention cache; "
            f"got a {model.class_name}"
        )
    named = cache.attention_modules(model.module, model.linears)
    if nameless := [path for module, path in paths.items() if module not in named.values()]:
        raise CheckpointError(
            f"{and_more(nameless)} has no linear layer of its own in the checkpoint, so its "
            "cache scales would have no name: drop `kv_cache`"
        )
    return {name: module for name, module in named.items() if module in paths}


class _Trial(TorchFunctionMode):
    """A short pass, which sees each call of torch, and so which module uses whose keys.

    Attributes:
        written: The name of each module that has cached keys, and those keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self.written: list[tuple[str, Tensor]] = []
        self._running: str | None = None
        self._reads: dict[str, str] = {}

    def find_writers(
        self, model: SimulatedModel, modules: Mapping[str, nn.Module]
    ) -> dict[str, str]:
        """For each module, the one that writes the cache that it reads. Most write their own."""
        with contextlib.ExitStack() as stack, torch.no_grad(), self:
            for name, module in modules.items():
                enter, leave = (functools.partial(self._set_running, to) for to in (name, None))
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
            model.run(torch.arange(_TRIAL_TOKENS)[None])
        writers = self._reads | {name: name for name, _ in self.written}
        if unseen := [name for name in modules if name not in writers]:
            raise CheckpointError(
                f"{and_more(unseen)} can cache keys and values, but text gives it none, so no "
                "scale can be found for them: drop `kv_cache`"
            )
        return writers

    def _set_running(self, name: str | None, *hook_arguments: object) -> None:
        self._running = name

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._running is not None:
            for writer, keys in self.written:
                if any(argument is keys for argument in args):
                    self._reads[self._running] = writer
        return func(*args, **(kwargs or {}))
