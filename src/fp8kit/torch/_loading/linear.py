"""A linear layer whose weight stays in FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch import TORCH, words_of
from fp8kit._backends.native import _core
from fp8kit._backends.native.matrices import Matrices
from fp8kit._backends.native.product import Streamer
from fp8kit._backends.protocol import Operand, Parts
from fp8kit._ops.matmul import matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit.torch._activations import Activations
from fp8kit.torch._loading.weight import LazyWeight


class FrozenLinear(nn.Module):
    """Codes and scales are buffers of integers, which move with the model and never widen."""

    codes: Tensor
    scales: Tensor
    _like: Tensor  # empty, in the model's dtype

    def __init__(
        self,
        scaled: ScaledArray,
        bias: nn.Parameter | None,
        activations: Activations | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = scaled.shape
        self.scheme, self.activations = scaled.scheme, activations
        self._dtypes = scaled.data.dtype, scaled.scale.dtype
        self._prepared: tuple[tuple[int, int], Streamer] | None = None
        self.register_buffer("codes", words_of(scaled.data).contiguous())
        self.register_buffer("scales", words_of(scaled.scale).contiguous())
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)
        self.register_parameter("bias", bias)

    @property
    def scaled(self) -> ScaledArray:
        """The weight, (out, in)."""
        data, scale = self.codes.view(self._dtypes[0]), self.scales.view(self._dtypes[1])
        return ScaledArray._unchecked(data, scale, scheme=self.scheme)

    @property
    def weight(self) -> Tensor:
        """For models that look into their layers."""
        scaled, dtype = self.scaled, self._like.dtype
        meta = torch.empty(scaled.shape, dtype=dtype, device="meta")
        return LazyWeight(meta, self.codes.device, lambda: dequantize(scaled, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        # Not `self.bias`: a module's `__getattr__` takes as long as a small product.
        bias = self._parameters["bias"]
        if torch.compiler.is_compiling():
            return self._in_general(x, bias)
        _core.borrow_team(torch.get_num_threads())
        try:
            tracked = x.requires_grad and torch.is_grad_enabled()
            if tracked or self.activations or not x.is_cpu or type(x) is not Tensor:
                return self._in_general(x, bias)
            streamer = self._streamer()
            if streamer is None or not streamer.takes(x.shape):
                return self._in_general(x, bias)
            wide = x.dtype is torch.float32
            y = torch.from_numpy(streamer((x if wide else x.float()).numpy()))
            if bias is not None:
                y += bias
            return y if wide else y.to(x.dtype)
        finally:
            _core.borrow_team(0)

    def _in_general(self, x: Tensor, bias: Tensor | None) -> Tensor:
        left = self.activations.quantize(x) if self.activations else x
        y: Tensor = matmul(left, self.scaled.T, bias=bias, dtype=x.dtype, accumulator="native")
        return y

    def _streamer(self) -> Streamer | None:
        """It views the buffers' memory, so it is made again whenever that has moved."""
        codes, scales = self._buffers["codes"], self._buffers["scales"]
        if codes is None or scales is None or not codes.is_cpu:
            return None
        addresses = codes.data_ptr(), scales.data_ptr()
        if self._prepared is None or self._prepared[0] != addresses:
            factor = Parts(Operand(codes, self.scheme.format, TORCH), scales, self.scheme)
            self._prepared = addresses, Streamer(Matrices.of(factor, 2))
        return self._prepared[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_words(tensor: Tensor) -> Tensor:
            """Unlike `.to`, `.type` casts integers too."""
            if (
                tensor.is_floating_point()
                or (probe := fn(tensor[:0].clone())).dtype == tensor.dtype
            ):
                return fn(tensor)
            return tensor.to(probe.device)

        self._prepared = None
        super()._apply(keeping_words, recurse)  # type: ignore[no-untyped-call]
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}"
