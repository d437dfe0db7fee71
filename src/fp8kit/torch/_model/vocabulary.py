"""Keeps a loaded model's embeddings and output head in 16 bits, for as long as it only infers.

Each token reads the whole head, so in a small model its size sets much of the speed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import describe, torch_internals
from fp8kit._backends.protocol import Parts, Prepared
from fp8kit.torch._model.prepared import multiply

_BAND = 1 << 20  # elements that are compared at a time
_FEW_ROWS = 16  # from which on torch's own 16-bit product is as good as ours

# The attributes and methods that neither read a tensor's values nor show where they lie.
_METADATA = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "element_size"),
        *("dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "is_nested"),
        *("device", "is_cpu", "is_cuda", "is_meta", "_has_compatible_shallow_copy_type"),
        *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"),
    }
)


def keep_in_16_bits(model: PreTrainedModel) -> None:
    """Narrow each embedding and head on the CPU whose values a 16-bit type holds exactly."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    for module in *embeddings, model.get_output_embeddings():  # type: ignore[no-untyped-call]
        weight = getattr(module, "weight", None)
        if type(weight) is nn.Parameter and weight.ndim == 2 and weight.numel():
            for dtype in (weight.dtype,) if weight.itemsize == 2 else (torch.bfloat16, torch.half):
                bands = weight.detach().split(max(1, _BAND // weight.shape[1]))
                if all(torch.equal(band.to(dtype).to(band.dtype), band) for band in bands):
                    SixteenBitWeight.take_over(weight, dtype)
                    break


class SixteenBitWeight(nn.Parameter):
    """A parameter of the model's dtype, whose values are held in 16 bits.

    Looking rows up and multiplying by it, without gradients, read those bits. Any other use first
    turns it into an ordinary parameter for good, so training and resizing work as they always do.
    """

    _stored: Tensor
    _product: Prepared

    @staticmethod
    def take_over(weight: Any, dtype: torch.dtype) -> None:
        """The parameter stays the same object, so that whatever is tied to it stays tied."""
        values = weight.detach().to(dtype)
        if dtype != weight.dtype:  # NaN would give away any use that went around this class
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        matrix = describe(values.T)
        weight.__class__ = SixteenBitWeight
        weight._stored, weight._product = values, backend_for(matrix).prepare(Parts(matrix))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Dynamo has widened the weight by inspecting it, and only remembers its former class.
        if torch.compiler.is_dynamo_compiling() or _name_of(func) in _METADATA:
            with torch_internals.no_subclass_functions():
                return func(*args, **kwargs)
        match args:
            case x, SixteenBitWeight() as weight, *rest if weight._only_infers(x, *rest):
                bias = rest[0] if rest else None
                if func is nn.functional.linear and not kwargs and weight._can_multiply(x, bias):
                    return weight._multiply(x, bias)
                if func is nn.functional.embedding and kwargs.get("max_norm") is None:
                    return func(x, weight._stored, *rest, **kwargs).to(weight.dtype)
        if args and isinstance(args[0], cls) and args[0]._is_unchanged_by(func, args[1:], kwargs):
            return None if _name_of(func) == "data" else args[0]
        torch_internals.pytree.tree_map_only(cls, cls._widen, (args, kwargs))
        return func(*args, **kwargs)

    def _only_infers(self, *others: object) -> bool:
        tensors = [each for each in others if isinstance(each, Tensor)]
        is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (self, *tensors))
        return not is_tracked and all(
            t.is_cpu and type(t) in (Tensor, nn.Parameter) for t in tensors
        )

    def _can_multiply(self, x: Tensor, bias: Tensor | None) -> bool:
        """If not, torch's own product either does more or words the error."""
        rows, columns = self._stored.shape
        fits = x.shape[-1:] == (columns,) and (bias is None or bias.shape == (rows,))
        is_watched = torch_internals.dispatch_mode_count() or torch.is_autocast_enabled("cpu")
        return fits and x.dtype == self.dtype and not is_watched

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype == self._stored.dtype and math.prod(x.shape[:-1]) >= _FEW_ROWS:
            return nn.functional.linear(x, self._stored, bias)
        return multiply(self._product, x, bias)

    def _is_unchanged_by(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Whether this is a step of moving a model to the device and dtype that it has already."""
        if _name_of(func) == "data":
            return len(args) == 1 and args[0] is self
        if func not in (Tensor.to, Tensor.cpu, Tensor.float, Tensor.bfloat16, Tensor.half):
            return False
        probe = torch.empty(0, 0, dtype=self.dtype, device="cpu")
        return func(probe, *args, **kwargs) is probe

    def _widen(self) -> nn.Parameter:
        with torch.inference_mode(False), torch_internals.untraced():
            values = self._stored.to(self.dtype)
            with torch_internals.no_subclass_functions():
                self.data = values
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        del self._stored, self._product
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self._widen().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._widen().__reduce_ex__(protocol)


def _name_of(func: Any) -> str:
    """For the getter or the setter of an attribute, the attribute's name."""
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name
