"""A scaled tensor of a checkpoint, whatever its dialect."""

from typing import NamedTuple

import numpy as np

from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import Activations, SchemeName, kind_of
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers, views


class Layer(NamedTuple):
    """A scaled tensor.

    Attributes:
        weight: Its codes, seen as a byte each even where they are stored packed.
        scale_name: What the scale is called after the module's name.
        divides: Whether the tensor scale and the input scale are stored as their reciprocals.
        transposed: Whether the plain model holds the transpose of each matrix.
        fp8_inputs: Whether a layer of FP4 weights quantizes its input to FP8.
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
    fp8_inputs: bool = False

    @property
    def kind(self) -> SchemeName:
        return kind_of(self.scheme)

    def multiplier(self, stored: FileTensor) -> float:
        """The value of the tensor scale or of the input scale, as a number that multiplies."""
        with np.errstate(divide="ignore"):
            value = np.float64(numbers.floats(stored.read(), stored.element).max())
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
        return np.ascontiguousarray(views.pack(codes.swapaxes(axis, -1)).swapaxes(axis, -1))
