"""A linear layer whose weight stays on disk."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fp8kit._ops.scaling import dequantize
from fp8kit._spec.scheme import Shape
from fp8kit.torch._activations import Activations
from fp8kit.torch._model.weight import LazyWeight


class FileLinear(nn.Module):
    """It reads its weight for each call, so a model of these takes the memory of one layer.

    Attributes:
        read: Gives the weight, (out, in), as float32 on the CPU.
        activations: How the input is quantized, if it is.
    """

    _like: Tensor  # empty, with the model's dtype and device

    def __init__(
        self, read: Callable[[], Tensor], shape: Shape, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.read, self.bias = read, bias
        self.activations: Activations | None = None
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Tensor:
        """For models that read it instead of calling the layer."""
        like = self._like
        meta = torch.empty(self.out_features, self.in_features, dtype=like.dtype, device="meta")
        return LazyWeight(meta, like.device, lambda: self.read().to(like))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.read().to(self._like), self.bias, self.activations)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activations: Activations | None = None
) -> Tensor:
    """A layer's output in x's dtype. Sums are float32, which is fast on every CPU."""
    inputs = dequantize(activations.quantize(x)) if activations else x.float()
    offset = None if bias is None else bias.float()
    return nn.functional.linear(inputs, weight.float(), offset).to(x.dtype)
