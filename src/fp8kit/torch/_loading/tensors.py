"""A checkpoint's tensors, read as torch's."""

import dataclasses

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, words_of
from fp8kit._ops.arguments import storage_of
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec import geometry
from fp8kit._spec.elements import WIDE
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import _layers, _values
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored
from fp8kit.checkpoint._source import Source
from fp8kit.checkpoint._unstack import unstack
from fp8kit.torch._activations import Activations


class Tensors:
    """The weights, without their scales and markers. Each is read when it is asked for."""

    def __init__(self, source: Source) -> None:
        # A stack of FP8 experts has to stay with its scale.
        fp8 = {name: t for name, t in source.tensors.items() if isinstance(t.element, Format)}
        wide = {name: t for name, t in source.tensors.items() if name not in fp8}
        wide = unstack(dataclasses.replace(source, tensors=wide)).tensors
        reading = _layers.read(dataclasses.replace(source, tensors=wide | fp8)).require_values()
        _values.require_finite_scales(reading)
        self._layers = reading.layers
        self.stored = reading.plain | {name: each.weight for name, each in self._layers.items()}
        self._starts: dict[str, tuple[int, int]] = {}  # a part's expert and row in its stack
        for stack in [each for name, each in self.stored.items() if self.is_fp8(name)]:
            self._unstack(source, stack)

    def _unstack(self, source: Source, stack: Stored) -> None:
        parts = unstack(dataclasses.replace(source, tensors={stack.name: stack})).tensors
        if parts.keys().isdisjoint(self.stored):
            del self.stored[stack.name]
            self.stored |= parts
            _, rows, columns = stack.shape
            if layer := self._layers.pop(stack.name, None):
                for name, part in parts.items():
                    self._layers[name] = layer
                    self._starts[name] = divmod((part.offset - stack.offset) // columns, rows)

    def is_fp8(self, name: str) -> bool:
        return isinstance(self.stored[name].element, Format)

    def scaled(self, name: str) -> ScaledArray:
        """An FP8 tensor. One that has no scale gets 1."""
        weight = self.stored[name]
        if layer := self._layers.get(name):
            if name in self._starts:
                return _part(layer, weight, *self._starts[name])
            return ScaledArray(_read(weight), _read(layer.scale), layer.scheme)
        one = torch.ones((1,) * len(weight.shape), dtype=torch.float32)
        return ScaledArray(_read(weight), one, Scheme(weight.element, None))

    def dense(self, name: str, dtype: torch.dtype) -> Tensor:
        """Narrowing is left to transformers, which keeps some tensors in float32."""
        if self.is_fp8(name):
            values: Tensor = dequantize(self.scaled(name), dtype=dtype)
            return values
        values = _read(self.stored[name])
        return values.float() if dtype == torch.float32 and values.is_floating_point() else values

    def activations(self, name: str) -> Activations | None:
        """How the checkpoint wants the input of this weight's layer quantized."""
        layer = self._layers.get(name)
        if layer is None or layer.form.activations == "none":
            return None
        if layer.form.activations == "dynamic":
            return Activations.beside(layer.scheme)
        scale = _read(layer.input_scale).float() if layer.input_scale else torch.empty(0)
        if not (scale.numel() and scale.isfinite().all() and scale.min() > 0):
            raise CheckpointError(
                f"{name} is declared with static activations, and has no positive, finite input "
                "scale: leave its activations unquantized"
            )
        return Activations.beside(layer.scheme, float(scale.max()))


def _part(stack: _layers.Layer, part: Stored, expert: int, start: int) -> ScaledArray:
    """Where the part starts inside a block, each of its rows gets a copy of its block's scales."""
    scheme, scales = stack.scheme, _read(stack.scale)
    experts, height, width = geometry.block_shape(scheme, stack.weight.shape)
    step = 1 if start % height and scales.shape[1] > 1 else height
    if scheme.block is not None:
        block = scheme.block[-2:] if step == height else (1, width)
        scheme = dataclasses.replace(scheme, block=block)
    rows = torch.arange(start, start + part.shape[0], step) // height
    return ScaledArray(
        _read(part), words_of(scales)[expert // experts, rows].view(scales.dtype), scheme
    )


def _read(stored: Stored) -> Tensor:
    element = stored.element
    if isinstance(element, Format):
        element = storage_of(element, TORCH)
    elif element not in WIDE:
        raise CheckpointError(f"{stored.name} is packed as {element}, which fp8kit cannot read")
    tensor, memory = TORCH.allocate(stored.shape, element)
    stored.read_into(memory, 0)
    assert isinstance(tensor, Tensor)
    return tensor
