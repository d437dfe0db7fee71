"""A linear layer whose weight stays in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch import dtype_for, words_of
from fp8kit._backends.libraries.torch_internals import (
    ConvertingModule,
    buffers_of,
    dispatch_mode_count,
    parameters_of,
)
from fp8kit._bridges.verbs import dequantize, matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._planning import InputRule
from fp8kit.torch._model.prepared import ProductCache, loaded_linear, multiply
from fp8kit.torch._model.weight import LazyWeight
from fp8kit.torch._threads import on_torch_threads

_FLOATS = tuple(map(dtype_for, FLOATS))


class FrozenLinear(ConvertingModule, nn.Linear):
    """Its codes and scales are integer buffers, so that `.to` moves them but never casts them.

    It is an `nn.Linear` so that libraries of adapters, such as peft, know what to wrap.
    """

    codes: Tensor
    scales: Tensor
    _like: Tensor  # empty, in the model's dtype

    def __init__(
        self,
        scaled: ScaledArray,
        bias: nn.Parameter | None,
        activations: InputRule | None,
        dtype: torch.dtype,
    ) -> None:
        nn.Module.__init__(self)  # `nn.Linear` would allocate a wide weight
        self.out_features, self.in_features = scaled.shape
        self.scheme, self.activations = scaled.scheme, activations
        self._dtypes = scaled.data.dtype, scaled.scale.dtype
        self._prepared = ProductCache()
        self.register_buffer("codes", words_of(scaled.data).contiguous())
        self.register_buffer("scales", words_of(scaled.scale).contiguous())
        if scaled.tensor_scale is not None:
            self.register_buffer("tensor_scale", words_of(scaled.tensor_scale))
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)
        self.register_parameter("bias", bias)

    @property
    def scaled(self) -> ScaledArray:
        """The weight, (out, in)."""
        data, scale = self.codes.view(self._dtypes[0]), self.scales.view(self._dtypes[1])
        whole = (
            self.get_buffer("tensor_scale").view(torch.float32)
            if self.scheme.tensor_scale
            else None
        )
        return ScaledArray._unchecked(data, scale, self.scheme, whole)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized weight, for models that read it instead of calling the layer."""
        dtype, device = self._like.dtype, self.codes.device
        meta = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        return LazyWeight(meta, device, lambda: dequantize(self.scaled, dtype=dtype), self.rescale)

    def rescale(self, factor: float) -> None:
        """Multiply the weight by way of its scales, which are widened to hold the product."""
        if (whole := self.scaled.tensor_scale) is not None:
            self.register_buffer("tensor_scale", words_of(whole * factor))
        elif factor != 1:
            self.scales = words_of(self.scaled.scale.float() * factor)
            self.scheme = Scheme(self.scheme.format, self.scheme.block, packed=self.scheme.packed)
            self._dtypes = self._dtypes[0], torch.float32

    def forward(self, input: Tensor) -> Tensor:
        bias = parameters_of(self)["bias"]
        is_tracked = input.requires_grad or (bias is not None and bias.requires_grad)
        if is_tracked and torch.is_grad_enabled():
            y: Tensor = _ThroughFrozen.apply(input, bias, self)  # type: ignore[no-untyped-call]
            return y
        return self._output(input, bias)

    def _output(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Skip `matmul`'s checks where they would pass: they take longer than a token's product."""
        buffers = buffers_of(self)
        codes, scales, whole = buffers["codes"], buffers["scales"], buffers.get("tensor_scale")
        fits = x.dtype in _FLOATS and x.shape[-1:] == (self.in_features,)
        is_together = x.device == codes.device and (bias is None or bias.device == x.device)
        is_plain = fits and is_together and type(x) is Tensor and not self.activations
        if not torch.compiler.is_compiling():
            if not is_plain or dispatch_mode_count():  # a tracer has to see the op
                return on_torch_threads(self._in_general)(x, bias)
            return multiply(self._prepared.get(codes, scales, whole, self.scheme), x, bias)
        if is_plain and x.is_cpu and not torch.compiler.is_exporting():
            y: Tensor = loaded_linear(x, codes, scales, whole, bias, self.scheme._key)
            return y
        return self._in_general(x, bias)

    def _in_general(self, x: Tensor, bias: Tensor | None) -> Tensor:
        left = self.activations.quantize(x.detach()) if self.activations else x
        y: Tensor = matmul(left, self.scaled.T, bias=bias, dtype=x.dtype, accumulator="native")
        return y

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Codes and scales may move but keep their type, although `.type` casts integers too."""
        self._prepared = ProductCache()  # the old one would keep the old memory
        if tensor.is_floating_point():
            return convert(tensor)
        probe = convert(tensor.new_empty(0))
        return convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

    def __getstate__(self) -> dict[str, Any]:
        """The input rule is stored as a plain tuple, so that pickles do not name its class."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        rule = self.activations and tuple(self.activations)
        return {**state, "_prepared": None, "activations": rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rule = state["activations"] and InputRule(*state["activations"])
        state = state | {"activations": rule, "_prepared": ProductCache()}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}"


class _ThroughFrozen(torch.autograd.Function):
    """Gradients of the input and the bias. It saves nothing, and ignores the input's rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer._output(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a frozen FP8 layer has no second derivative: drop create_graph=True"
            )
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = matmul(gradient, ctx.layer.scaled, dtype=gradient.dtype, accumulator="native")
        if ctx.needs_input_grad[1]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
        return of_x, of_bias, None
