"""Sees or changes the keys and values that attention caches. Keys have been rotated by then."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from fp8kit._bridges.verbs import dequantize, quantize
from fp8kit._spec.messages import and_more
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import CheckpointError

Change: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # transformers' names for the cache
_PER_HEAD = Scheme("e4m3fn", (-1, -1))  # of (batch, heads, tokens, width)


def attention_modules(model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The attention modules that are handed a cache, by their names in the checkpoint.

    `layers` has the model's linear layers by theirs. Linear attention is among the result,
    although it caches no keys, since other tools store cache scales for it.
    """
    names = {layer: name for name, layer in layers.items()}
    return {
        name: module
        for module in model.modules()
        if can_cache_keys(module) or ("Attention" in type(module).__name__ and _argument(module))
        if (name := _stored_name(module, names))
    }


def can_cache_keys(module: nn.Module) -> bool:
    """Whether the module's own code, and not that of a part, can add keys and values to a cache.

    Linear attention, convolutions and state-space layers keep their state by other methods.
    """
    return _calls_update(module) and sum(map(_calls_update, module.modules())) == 1


def latent_expansion(module: nn.Module) -> nn.Module | None:
    """In latent attention, the layer that makes each head's keys and values from the latent."""
    return getattr(module, "kv_b_proj", None)


def intercept(module: nn.Module, change: Change) -> None:
    """Pass an attention module's new keys and values through `change`, cached or not."""
    module.register_forward_pre_hook(_Hook(_argument(module) or "", change), with_kwargs=True)


def round_as_stored(modules: Mapping[str, nn.Module], scales: Mapping[str, Tensor]) -> None:
    """Round keys and values to FP8 under a checkpoint's scales, as a server's cache does."""
    owners = {name.rpartition(".")[0] for name in scales}
    if unknown := sorted(owners - modules.keys()):
        raise CheckpointError(
            f"{and_more(unknown)} has cache scales, and is no attention module that takes a "
            "cache: leave activations unquantized"
        )
    for name in owners:
        of_keys, of_values = (scales.get(f"{name}.{part}_scale") for part in "kv")
        if latent_expansion(modules[name]) is not None:
            # transformers caches the latent as keys, and the rotary key as values. A server
            # caches both in one row, under the scale of keys.
            of_values = of_keys
        if can_cache_keys(modules[name]):
            intercept(modules[name], _Round(of_keys, of_values))


def rounded(x: Tensor, scale: Tensor | None) -> Tensor:
    """Keys or values as an FP8 cache gives them back. Without a scale, they stay wide.

    Gradients pass straight through the rounding.
    """
    if scale is None or not x.numel():
        return x
    values: Tensor = dequantize(quantize(x.detach(), _PER_HEAD, scale=scale), dtype=x.dtype)
    return values + (x - x.detach()) if x.requires_grad else values


def _argument(module: nn.Module) -> str | None:
    """The parameter by which the module takes a cache."""
    return next((a for a in _ARGUMENTS if a in inspect.signature(module.forward).parameters), None)


def _calls_update(module: nn.Module) -> bool:
    """Whether it takes a cache and names `update`. Running it would miss what needs an image."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "update" in code.co_names and _argument(module) is not None


def _stored_name(module: nn.Module, names: Mapping[nn.Module, str]) -> str | None:
    """A module's name in the checkpoint, from that of the nearest linear layer inside it."""
    inside = [(path.count(".") + 1, names[m]) for path, m in module.named_modules() if m in names]
    if not inside:
        return None
    depth, name = min(inside, key=lambda layer: layer[0])
    return name.rsplit(".", depth)[0]


@dataclass
class _Round:
    """Rounds keys and values under these scales."""

    of_keys: Tensor | None
    of_values: Tensor | None

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return rounded(keys, self.of_keys), rounded(values, self.of_values)


@dataclass
class _Hook:
    """Replaces the cache that a module is given as `argument`, by keyword or by position."""

    argument: str
    change: Change

    def __call__(self, module: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
        if self.argument not in options:
            at = list(inspect.signature(module.forward).parameters).index(self.argument)
            if at < len(inputs):
                return (*inputs[:at], self._wrap(module, inputs[at]), *inputs[at + 1 :]), options
        return inputs, options | {self.argument: self._wrap(module, options.get(self.argument))}

    def _wrap(self, module: nn.Module, cache: Any) -> Any:
        if not isinstance(cache, EncoderDecoderCache):
            return _ChangingCache(_NoCache(module) if cache is None else cache, self.change)
        # Attention tests for this class, and then takes one of the two caches in it.
        pair = copy.copy(cache)
        pair.self_attention_cache = self._wrap(module, cache.self_attention_cache)
        pair.cross_attention_cache = self._wrap(module, cache.cross_attention_cache)
        return pair


class _ChangingCache:
    """Stands in front of a cache, and changes the keys and values that enter it."""

    def __init__(self, cache: Any, change: Change) -> None:
        self._cache, self._change = cache, change

    def update(self, keys: Tensor, values: Tensor, *others: Any, **options: Any) -> Any:
        return self._cache.update(*self._change(keys, values), *others, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class _NoCache:
    """Serves one call of a module that was given no cache, so that it still shows its keys."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._empty: DynamicCache | None = None

    def update(self, keys: Tensor, values: Tensor, *others: Any, **options: Any) -> Any:
        return keys, values

    def get_seq_length(self, *others: Any, **options: Any) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        """Other state, such as an indexer's or a convolution's, goes to a real, empty cache."""
        if self._empty is None:
            config: Any = getattr(self._module, "config", None)
            self._empty = DynamicCache(config=config)
        return getattr(self._empty, name)
