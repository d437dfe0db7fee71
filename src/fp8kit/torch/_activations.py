"""How a served layer quantizes its input."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from fp8kit._bridges.verbs import quantize
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import Scheme, scale_type


class Activations(NamedTuple):
    """A scheme, with a static scale or None for scales from the input at hand.

    Under a scheme with a tensor scale, that is the static one.
    """

    scheme: Scheme
    scale: float | None = None

    @staticmethod
    def beside(weights: Scheme, scale: float | None = None) -> "Activations":
        """The scheme that loaders pair with these weights: their blocks along K, for each token."""
        if weights.format.bits == 4 and (weights.tensor_scale or scale is None):
            return Activations(dataclasses.replace(weights, packed=False), scale)
        if scale is not None or weights.block is None:
            return Activations(Scheme(weights.format), scale)
        kind = weights.scale_format if scale_type(weights).powers_of_two else "float32"
        return Activations(
            dataclasses.replace(weights, block=weights.block[-1:], scale_format=kind)
        )

    def quantize(self, x: Tensor) -> ScaledArray:
        if self.scheme.tensor_scale:
            return quantize(x.detach(), self.scheme, tensor_scale=self.scale)
        return quantize(x.detach(), self.scheme, scale=self.scale)
