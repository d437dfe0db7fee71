"""A checkpoint's tensors, read as torch's."""

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH
from fp8kit._backends.native.calls import allocate
from fp8kit._ops.arguments import storage_of
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.elements import WIDE
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._open import open_for_running
from fp8kit.torch._activations import Activations


class Tensors:
    """The weights, without their scales and markers. Each is read when it is asked for."""

    def __init__(self, source: Source) -> None:
        parsed = open_for_running(source)
        self._layers, self._cache_scales = parsed.layers, parsed.keys_and_values
        self.stored = parsed.plain | {name: each.weight for name, each in self._layers.items()}

    @property
    def cache_scales(self) -> dict[str, Tensor]:
        """Those of cached keys and values, by names such as `attn.k_scale`."""
        return {name: _read(scale).float() for name, scale in self._cache_scales.items()}

    def is_fp8(self, name: str) -> bool:
        return isinstance(self.stored[name].element, Format)

    def scaled(self, name: str) -> ScaledArray:
        """An FP8 tensor. One that has no scale gets 1."""
        weight = self.stored[name]
        if layer := self._layers.get(name):
            data = torch.from_numpy(layer.packed_codes()) if layer.scheme.packed else _read(weight)
            whole = torch.tensor(layer.factor, dtype=torch.float32) if layer.tensor_scale else None
            return ScaledArray(data, _read(layer.scale), layer.scheme, tensor_scale=whole)
        one = torch.ones((1,) * len(weight.shape), dtype=torch.float32)
        return ScaledArray(_read(weight), one, Scheme(weight.element, None))

    def dense(self, name: str, dtype: torch.dtype) -> Tensor:
        """Narrowing is left to transformers, which keeps some tensors in float32."""
        if self.is_fp8(name):
            values: Tensor = dequantize(self.scaled(name), dtype=dtype)
            return values.mT if name in self._layers and self._layers[name].transposed else values
        values = _read(self.stored[name])
        return values.float() if dtype == torch.float32 and values.is_floating_point() else values

    def activations(self, name: str) -> Activations | None:
        """How the checkpoint wants the input of this weight's layer quantized."""
        layer = self._layers.get(name)
        if layer is None or layer.activations == "none":
            return None
        weights = (
            Scheme.of("mxfp8" if layer.kind == "mxfp4" else "channel")
            if layer.fp8_inputs
            else layer.scheme
        )
        if layer.activations == "dynamic":
            return Activations.beside(weights)
        if layer.activations == "unscaled":
            return Activations.beside(layer.scheme, 1.0)
        scale = _read(layer.input_scale).float() if layer.input_scale else torch.empty(0)
        if not (layer.input_scale and scale.numel() and scale.isfinite().all() and scale.min() > 0):
            raise CheckpointError(
                f"{name} is declared with static activations, and has no positive, finite input "
                "scale: leave its activations unquantized"
            )
        return Activations.beside(weights, layer.multiplier(layer.input_scale))


def _read(stored: FileTensor) -> Tensor:
    element = stored.element
    if isinstance(element, Format):
        element = storage_of(element, TORCH)
    elif element not in WIDE:
        raise CheckpointError(f"{stored.name} is packed as {element}, which fp8kit cannot read")
    tensor, memory = allocate(TORCH, stored.shape, element)
    stored.read_into(memory, 0)
    assert isinstance(tensor, Tensor)
    return tensor
