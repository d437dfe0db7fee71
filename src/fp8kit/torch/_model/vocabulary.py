"""Keeps a loaded model's token embedding and output head in 16 bits, for as long as it only infers.

Each token reads the whole head, so in a small model its size sets much of the speed.

While a weight is narrow, its modules have no parameter to give out. Whoever asks for one first
turns it back into the ordinary parameter, for good. So nothing can come to hold a tensor that is
not what it seems, and training, resizing and compiling work as they do in any model.
"""

import inspect
import itertools
import math
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import describe, torch_internals
from fp8kit._backends.libraries.torch import is_ordinary
from fp8kit._backends.protocol import Parts, Prepared
from fp8kit.torch._model.places import is_linear
from fp8kit.torch._model.prepared import multiply
from fp8kit.torch._model.weight import LazyWeight

_BAND = 1 << 20  # elements that are compared at a time
_FEW_ROWS = 16  # from which on torch's own 16-bit product is as good as ours
# `generate` calls these, and they ask for a model's first parameter only to learn its type.
_TYPE_GETTERS = {getattr(PreTrainedModel, name).fget.__code__ for name in ("dtype", "device")}


def keep_in_16_bits(model: Any) -> None:
    """Narrow the embedding and the head of a model on the CPU, if 16 bits hold them exactly."""
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # it has several towers, or reads no tokens
        return
    weights = {getattr(module, "weight", None) for module in filter(_is_plain, ends)}
    users = {
        weight: [m for m in model.modules() if any(p is weight for p in m.parameters(False))]
        for weight in weights
        if type(weight) is nn.Parameter and weight.numel()
    }
    for weight, modules in users.items():
        if all(map(_is_plain, modules)) and (dtype := _narrow_type(weight)):
            _NarrowWeight(weight, dtype, modules)


def _is_plain(module: Any) -> bool:
    """Whether it only multiplies by its weight, or only looks rows up."""
    if isinstance(module, nn.Embedding):
        return module.max_norm is None
    return isinstance(module, nn.Linear) and is_linear(module)


def _narrow_type(weight: Tensor) -> torch.dtype | None:
    if weight.itemsize == 2:
        return weight.dtype
    bands = weight.detach().split(max(1, _BAND // weight.shape[1]))
    for dtype in torch.bfloat16, torch.float16:
        if all(torch.equal(band.to(dtype).to(band.dtype), band) for band in bands):
            return dtype
    return None


class _Stored(NamedTuple):
    values: Tensor  # in 16 bits
    lazy: LazyWeight  # the same values in the model's dtype
    product: Prepared


class _NarrowWeight:
    """Takes a parameter's memory and its place in these modules, until `widen` gives them back."""

    def __init__(self, weight: nn.Parameter, dtype: torch.dtype, modules: list[nn.Module]) -> None:
        values, wide = weight.detach().to(dtype), weight.dtype
        meta, matrix = torch.empty_like(weight, device="meta"), describe(values.T)

        def look_up(ids: Tensor) -> Tensor:
            return nn.functional.embedding(ids, values).to(wide)

        lazy = LazyWeight(meta, values.device, lambda: values.to(wide), look_up=look_up)
        product = backend_for(matrix).prepare(Parts(matrix))
        self.stored: _Stored | None = _Stored(values, lazy, product)
        self._weight, self._lock = weight, threading.Lock()
        self._classes = {module: type(module) for module in modules}
        weight.data = weight.new_empty(0)
        for module, kind in self._classes.items():
            torch_internals.unwatched_parameters(module)["weight"] = None
            module.__class__ = _narrowed(kind, self)

    def widen(self) -> None:
        with self._lock:
            if self.stored is None:
                return
            with torch.inference_mode(self._weight.is_inference()), torch_internals.untraced():
                self._weight.data = self.stored.values.to(self._weight.dtype)
            for module, kind in self._classes.items():
                torch_internals.unwatched_parameters(module)["weight"] = self._weight
                object.__setattr__(module, "__class__", kind)
            self.stored = None


def _narrowed(kind: Any, weight: _NarrowWeight) -> type[nn.Module]:
    """The class that a module has while its weight is narrow."""

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def widen() -> None:
        """Dynamo runs this as it meets it, instead of tracing it."""
        weight.widen()

    class Narrowed(torch_internals.WatchedModule, kind):  # type: ignore[misc]
        def _before_listing(self) -> dict[str, Any] | None:
            if (stored := weight.stored) and _is_type_asked_for():
                return {"weight": stored.lazy}
            widen()
            return None

        def _is_changed_by(self, convert: Callable[[Tensor], Tensor]) -> bool:
            if (stored := weight.stored) is None:
                return True
            probe = torch.zeros(1, 1, dtype=stored.lazy.dtype, device="cpu")
            return convert(probe) is not probe or probe.is_shared()

        @property
        def weight(self) -> Any:
            widen()
            return self.weight

        def forward(self, *arguments: Any, **options: Any) -> Any:
            only_infers = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            stored = weight.stored if only_infers else None
            if stored and all(map(is_ordinary, arguments)):
                if isinstance(self, nn.Embedding):
                    return kind.forward(
                        _with_weight(self, kind, stored.lazy), *arguments, **options
                    )
                if len(arguments) == 1 and _can_multiply(arguments[0], stored.lazy):
                    bias: Any = self.bias
                    return _product(arguments[0], stored, bias)
            widen()
            return kind.forward(self, *arguments, **options)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in ("weight", "bias"):
                widen()
            kind.__setattr__(self, name, value)

        def __reduce_ex__(self, protocol: Any) -> Any:
            widen()
            return self.__reduce_ex__(protocol)

    Narrowed.__name__ = kind.__name__
    return Narrowed


def _is_type_asked_for() -> bool:
    """If transformers changes so that this fails to tell, weights only widen sooner."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 12)
    return any(frame.f_code in _TYPE_GETTERS for frame, _ in callers)


def _with_weight(module: nn.Module, kind: Any, weight: Tensor) -> Any:
    """A twin of an embedding, for a `forward` that does more than look rows up, as Gemma's."""
    twin = object.__new__(kind)
    vars(twin).update(vars(module), weight=weight)
    return twin


def _can_multiply(x: Tensor, weight: Tensor) -> bool:
    """If not, torch's own product either does more or words the error."""
    fits = x.dtype == weight.dtype and x.shape[-1:] == weight.shape[1:]
    return fits and not torch.is_autocast_enabled("cpu")


def _product(x: Tensor, stored: _Stored, bias: Tensor | None) -> Tensor:
    if x.dtype == stored.values.dtype and math.prod(x.shape[:-1]) >= _FEW_ROWS:
        return nn.functional.linear(x, stored.values, bias)
    return multiply(stored.product, x, bias)
