"""A scaled tensor of a checkpoint, whatever its dialect."""

from typing import NamedTuple

import numpy as np

from fp8kit._backends import packing
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations, SchemeName, kind_of
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers, planned
from fp8kit.checkpoint._plan import UNMEASURED, InputRule


class StoredLayer(NamedTuple):
    """The tensors that a checkpoint has for a packed weight."""

    module: str
    codes: FileTensor
    scale: FileTensor | None
    tensor_scale: FileTensor | None
    input_scale: FileTensor | None

    @property
    def names(self) -> list[str]:
        parts = self.codes, self.scale, self.tensor_scale, self.input_scale
        return [part.name for part in parts if part]


class Layer(NamedTuple):
    """A scaled tensor.

    Attributes:
        weight: Its codes, seen as a byte each even where they are stored packed.
        scale_name: What the scale is called after the module's name.
        divides: Whether the tensor scale and the input scale are stored as their reciprocals.
        transposed: Whether the plain model holds the transpose of each matrix.
        input_scheme: As in `LayerScaling`.
        tensor_scale_unit: As in `PackedForm`.
    """

    weight: FileTensor
    scale: FileTensor
    scheme: Scheme
    activations: Activations
    scale_name: str
    input_scale: FileTensor | None = None
    tensor_scale: FileTensor | None = None
    divides: bool = False
    transposed: bool = False
    input_scheme: Scheme | str | None = None
    tensor_scale_unit: float = 1.0

    @staticmethod
    def unscaled(weight: FileTensor) -> "Layer":
        """An FP8 tensor that has no scale, with a scale of 1."""
        one = planned("", "float32", (1,) * len(weight.shape), np.float32(1).tobytes())
        return Layer(weight, one, Scheme(weight.element), "none", "")

    @property
    def fp8_inputs(self) -> bool:
        """Whether its weights are FP4, and it is declared with inputs that are not."""
        inputs = self.input_scheme
        is_fp4 = isinstance(inputs, Scheme) and inputs.format.bits == 4
        return self.kind in FP4_KINDS and inputs is not None and not is_fp4

    def input_rule(self) -> InputRule | None:
        """How its input is quantized. A static scale is read from the file."""
        if self.activations == "none":
            return None
        scale = 1.0 if self.activations == "unscaled" else None
        if self.activations == "static":
            scale = self.multiplier(self.input_scale) if self.input_scale else UNMEASURED
        if isinstance(self.input_scheme, Scheme):
            return InputRule(self.input_scheme, scale)
        return InputRule.beside(self.scheme, scale)

    @property
    def kind(self) -> SchemeName:
        return kind_of(self.scheme)

    @property
    def form(self) -> tuple[object, ...]:
        """The same for all layers that one group of a config can declare."""
        return self.kind, self.scheme.block, self.activations, self.input_scheme

    def multiplier(self, stored: FileTensor) -> float:
        """The value of the tensor scale or of the input scale, as a number that multiplies."""
        with np.errstate(divide="ignore"):
            value = np.float64(numbers.floats(stored.read(), stored.element).max())
            value /= self.tensor_scale_unit if stored is self.tensor_scale else 1
            return float(1 / value if self.divides else value)

    @property
    def factor(self) -> float:
        """The tensor scale in float32, or 1. It is read from the file."""
        with np.errstate(over="ignore"):
            return (
                float(np.float32(self.multiplier(self.tensor_scale))) if self.tensor_scale else 1.0
            )

    def packed_codes(self) -> RawArray:
        """The data of its `ScaledArray`, if the scheme is packed."""
        codes = self.weight.read().reshape(self.weight.shape)
        axis = geometry.packed_axis(self.scheme)
        return np.ascontiguousarray(packing.pack(codes, axis))
