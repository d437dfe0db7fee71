"""A linear layer whose weight stays in FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch import words_of
from fp8kit._backends.native import _core
from fp8kit._ops.matmul import matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit.torch._activations import Activations


class FrozenLinear(nn.Module):
    """Its buffers are integers, which `.to(dtype)` leaves alone."""

    codes: Tensor
    scales: Tensor

    def __init__(
        self, scaled: ScaledArray, bias: nn.Parameter | None, activations: Activations | None
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = scaled.shape
        self.scheme, self.activations = scaled.scheme, activations
        self._dtypes = scaled.data.dtype, scaled.scale.dtype
        self.register_buffer("codes", words_of(scaled.data).contiguous())
        self.register_buffer("scales", words_of(scaled.scale).contiguous())
        self.bias = bias

    @property
    def scaled(self) -> ScaledArray:
        """The weight, (out, in)."""
        data, scale = map(Tensor.view, (self.codes, self.scales), self._dtypes)
        return ScaledArray._unchecked(data, scale, scheme=self.scheme)

    def forward(self, x: Tensor) -> Tensor:
        _core.borrow_team(torch.get_num_threads())
        try:
            left = self.activations.quantize(x) if self.activations else x
            return matmul(left, self.scaled.T, bias=self.bias, dtype=x.dtype, accumulator="native")
        finally:
            _core.borrow_team(0)
