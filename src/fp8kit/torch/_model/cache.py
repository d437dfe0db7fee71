"""Sees or changes the keys and values that attention caches. Keys have been rotated by then."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

from fp8kit._bridges.verbs import dequantize, quantize
from fp8kit._spec.messages import and_more
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import CheckpointError

Change: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # transformers' names for the cache
_PER_HEAD = Scheme("e4m3fn", (-1, -1))  # of (batch, heads, tokens, width)


def attention_modules(model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The modules that are handed a cache, named as the parents of these layers are stored."""
    names = {layer: name for name, layer in layers.items()}
    return {
        stored.rpartition(".")[0]: module
        for module in model.modules()
        if "Attention" in type(module).__name__ and _argument(module)
        if (stored := next((names[child] for child in module.children() if child in names), None))
    }


def intercept(module: nn.Module, change: Change) -> None:
    """Pass an attention module's new keys and values through `change`, cached or not."""
    module.register_forward_pre_hook(_Hook(_argument(module) or "", change), with_kwargs=True)


def round_as_stored(modules: Mapping[str, nn.Module], scales: Mapping[str, Tensor]) -> None:
    """Round keys and values to FP8 under a checkpoint's scales, as a quantized cache does."""
    owners = {name.rpartition(".")[0] for name in scales}
    if unknown := sorted(owners - modules.keys()):
        raise CheckpointError(
            f"{and_more(unknown)} has cache scales, and is no attention module that takes a "
            "cache: leave activations unquantized"
        )
    for name in owners:
        intercept(modules[name], _Round(*(scales.get(f"{name}.{x}_scale") for x in "kv")))


def _argument(module: nn.Module) -> str | None:
    return next((a for a in _ARGUMENTS if a in inspect.signature(module.forward).parameters), None)


@dataclass
class _Round:
    of_keys: Tensor | None
    of_values: Tensor | None

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return rounded(keys, self.of_keys), rounded(values, self.of_values)


def rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    """Keys or values as an FP8 cache gives them back. Without a scale, they stay wide."""
    if scale is None:
        return x
    values: Tensor = dequantize(quantize(x.detach(), _PER_HEAD, scale=scale), dtype=x.dtype)
    return values


@dataclass
class _Hook:
    argument: str
    change: Change

    def __call__(self, module: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
        return inputs, options | {self.argument: _Cache(options.get(self.argument), self.change)}


class _Cache:
    """Stands in front of transformers' cache, or of none."""

    def __init__(self, cache: Any, change: Change) -> None:
        self._cache, self._change = cache, change

    def update(self, keys: Tensor, values: Tensor, *others: Any, **options: Any) -> Any:
        changed = self._change(keys, values)
        return changed if self._cache is None else self._cache.update(*changed, *others, **options)

    def get_seq_length(self, *others: Any, **options: Any) -> Any:
        return 0 if self._cache is None else self._cache.get_seq_length(*others, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
