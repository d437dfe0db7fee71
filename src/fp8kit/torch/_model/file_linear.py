"""Layers whose weights stay on disk, so that a model of them takes the memory of one layer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fp8kit._ops.scaling import dequantize
from fp8kit.checkpoint._planning import FileTensor, LayerPlan
from fp8kit.torch._model import tensors
from fp8kit.torch._model.linear import FrozenLinear
from fp8kit.torch._model.weight import LazyWeight

# Called in a backward pass, with a layer's input and the gradients of its input and its output.
Observer: TypeAlias = Callable[[Tensor, Tensor, Tensor], None]

_BAND = 1 << 21  # the most elements of a wide weight that are read at once


class FileLinear(nn.Module):
    """For each call, it reads its weight. If it is `quantized`, it computes as `load`'s layer does.

    Only a wide layer has a backward pass, and only that calls its `observer`.
    """

    _like: Tensor  # empty, with the model's dtype and device

    def __init__(
        self,
        stored: FileTensor,
        quantized: LayerPlan | None,
        bias: nn.Parameter | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = stored.shape
        self.stored, self.quantized, self.bias = stored, quantized, bias
        self.observer: Observer | None = None
        self.product_type = torch.float32  # of a wide layer's factors
        self._factor = 1.0  # by which the model has rescaled the weight
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Tensor:
        """For models that read it instead of calling the layer."""
        like = self._like
        meta = torch.empty(self.stored.shape, dtype=like.dtype, device="meta")
        return LazyWeight(meta, like.device, self._whole_weight, self._rescale)

    def forward(self, x: Tensor) -> Tensor:
        if self.quantized:
            weight = tensors.scaled(self.quantized)
            frozen = FrozenLinear(weight, self.bias, self.quantized.inputs, self._like.dtype)
            frozen.rescale(self._factor)
            y: Tensor = frozen.to(x.device)(x)
            return y
        if self.observer and not x.requires_grad:  # as in a model's first layers
            x = x.detach().requires_grad_()
        y = _WideProduct.apply(x, self)  # type: ignore[no-untyped-call]
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def bands(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the wide weight's rows, rounded to the model's dtype, in `product_type`."""
        rows, step = range(self.out_features), max(1, _BAND // self.in_features)
        for start in rows[::step]:
            band = tensors.read(self.stored, rows[span := slice(start, start + step)])
            band = (
                band if band.dtype == self.product_type == torch.bfloat16 else band.to(self._like)
            )
            yield span, self.rescaled(band.to(self._like.device, self.product_type))

    def rescaled(self, weight: Tensor) -> Tensor:
        """A weight of this layer, with any factor that the model has applied to it."""
        return weight if self._factor == 1 else weight * self._factor

    def _whole_weight(self) -> Tensor:
        values = (
            dequantize(tensors.scaled(self.quantized))
            if self.quantized
            else tensors.read(self.stored)
        )
        return self.rescaled(values.to(self._like))

    def _rescale(self, factor: float) -> None:
        self._factor *= factor


class _WideProduct(torch.autograd.Function):
    """Sums are float32, whatever the model's dtype. The backward pass reads the weight again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FileLinear) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x if layer.observer else None)
        factor = x.to(layer.product_type)
        parts = [nn.functional.linear(factor, band) for _, band in layer.bands()]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        factor = gradient.to(ctx.layer.product_type)
        parts = ((factor[..., span] @ band).float() for span, band in ctx.layer.bands())
        of_x = functools.reduce(Tensor.add_, parts)
        if ctx.layer.observer:
            ctx.layer.observer(ctx.saved_tensors[0].detach(), of_x, gradient)
        return of_x, None


def leave_on_disk(embedding: nn.Module, stored: FileTensor, like: Tensor) -> None:
    """Have an embedding read the rows that it looks up. `like` has the model's dtype and device."""

    def look_up(ids: Tensor) -> Tensor:
        wanted, places = ids.unique(return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < stored.shape[0]:
            raise IndexError(f"{stored.name} has no row {int(wanted[-1])}")
        rows = [tensors.read(stored, range(row, row + 1)) for row in wanted.tolist()]
        return torch.cat(rows or [tensors.read(stored, range(0))]).to(like)[places]

    meta = torch.empty(stored.shape, dtype=like.dtype, device="meta")
    # transformers finds a model's dtype and device from its parameters, so an empty one stays.
    embedding.register_parameter("weight", nn.Parameter(like, requires_grad=False))
    vars(embedding)["weight"] = LazyWeight(
        meta, like.device, lambda: tensors.read(stored).to(like), look_up=look_up
    )
