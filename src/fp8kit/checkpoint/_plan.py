"""The one description of a quantized model. Its file, its simulation and its figures follow."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._bridges.verbs import quantize
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.checkpoint._files import FileTensor, Source, numbers
from fp8kit.checkpoint._model.experts import unstack

# The static scale of a plan that waits for calibration. It can be checked, but not run or written.
UNMEASURED = math.nan


class InputRule(NamedTuple):
    """How a layer quantizes its input.

    Attributes:
        scale: A static scale, or None to take all scales from the input at hand. Under a scheme
            with a tensor scale, only that one is static.
    """

    scheme: Scheme
    scale: float | None = None

    @staticmethod
    def beside(weights: Scheme, scale: float | None = None) -> "InputRule":
        """The rule that loaders pair with these weights: their blocks along K, for each token."""
        is_fp4 = weights.format.bits == 4 and (weights.tensor_scale or scale is None)
        if not is_fp4 and (scale is not None or weights.block is None):
            return InputRule(Scheme(weights.format), scale)
        own = scale_type(weights)
        kind = own.name if own.powers_of_two or own.is_narrow else "float32"
        scheme = dataclasses.replace(
            weights,
            block=weights.block and weights.block[-1:],
            scale_format=kind,
            scale_rule="nearest" if own.is_narrow else "ceil",
            packed=False,
        )
        return InputRule(scheme, scale)

    def quantize(self, x: Any) -> ScaledArray:
        if self.scheme.tensor_scale:
            return quantize(x, self.scheme, tensor_scale=self.scale)
        return quantize(x, self.scheme, scale=self.scale)


class Produced(NamedTuple):
    """A quantized layer, or a rectangle of it.

    Attributes:
        weight: NumPy arrays under the layer's scheme, or unsigned integers with the same bits.
        corner: The row and column of the layer at which it starts. Along each axis it is whole
            blocks, or lies within one block and has the same scale as the rest of that. Under a
            per-tensor scheme, one long row may run on into the rows below.
        squares: The sums of squares of its error and of its original, if they are known.
        tensor_scale: The weight's tensor scale, if that is known more exactly than in float32.
        survival: For a merged adapter, the sums that `_writing.steps.survival` describes.
    """

    weight: ScaledArray
    corner: tuple[int, int] = (0, 0)
    squares: tuple[float, float] | None = None
    tensor_scale: float | None = None
    survival: tuple[float, float] | None = None


class Producer(Protocol):
    """A source of codes and scales. It must pickle, and give the same bytes on every run."""

    @property
    def name(self) -> str:
        """With any settings: a run resumes only under the same name."""

    def produce(self, layer: "LayerPlan") -> Iterator[Callable[[], Produced]]:
        """Calls whose results cover the layer. A few run at once, so their size bounds memory."""


class LayerPlan(NamedTuple):
    """One quantized weight.

    Attributes:
        weight: The source's tensor.
        scheme: That of its values, with a byte for each code.
        inputs: How its layer quantizes its input, if it does.
        values: Where its codes and scales come from.
        peers: The weights, this one included, that a per-tensor scale must cover.
        packed: Whether two codes share a byte once they are stored or loaded.
        transposed: Whether the model holds the transpose of each matrix.
    """

    weight: FileTensor
    scheme: Scheme
    inputs: InputRule | None
    values: Producer
    peers: tuple[FileTensor, ...] = ()
    packed: bool = False
    transposed: bool = False

    def read(self, rows: range | None = None) -> npt.NDArray[np.float32]:
        """The values of a source that is not quantized, or those of a run of its rows."""
        height, width = self.weight.shape
        rows = range(height) if rows is None else rows
        words = self.weight.read(rows.start * width, len(rows) * width)
        return numbers.floats(words, self.weight.element).reshape(-1, width).copy()

    def quantized(self) -> ScaledArray:
        """The codes and scales that a writer would be given, whole, as unsigned integers."""
        codes, scales, tensor_scale = self._joined()
        scheme = dataclasses.replace(self.scheme, packed=self.packed)
        if self.packed:
            axis = geometry.packed_axis(scheme)
            codes = packing.pack(codes, axis)
        return ScaledArray._unchecked(codes, scales, scheme, tensor_scale)

    def _joined(self) -> tuple[Any, Any, Any]:
        shape, scales = self.weight.shape, None
        codes = np.empty(shape, np.uint8)
        for call in self.values.produce(self):
            piece, (row, column), *_ = call()
            data, scale = piece.data.view(np.uint8), piece.scale.view(f"u{piece.scale.itemsize}")
            if data.shape == shape:
                return data, scale, piece.tensor_scale
            if scales is None:
                scales = np.empty(geometry.scale_shape(self.scheme, shape), scale.dtype)
            if len(data) == 1:  # which may run on into the rows below
                codes.reshape(-1)[row * shape[1] + column :][: data.size] = data[0]
            else:
                codes[row:, column:][: len(data), : data.shape[1]] = data
            height, width = geometry.block_shape(self.scheme, shape)
            scales[row // height :, column // width :][: len(scale), : scale.shape[1]] = scale
        return codes, scales, piece.tensor_scale


@dataclass(frozen=True)
class Plan:
    """A model, with what is quantized in it and how.

    Attributes:
        source: Its config and its tensors, with a matrix for each expert, and without any scales.
        layers: By the names of their weights.
        skipped: Why each other matrix stays wide, where that is known.
        cache: The scales of cached keys and values, by names such as `attn.k_scale`.
    """

    source: Source
    layers: Mapping[str, LayerPlan] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    cache: Mapping[str, FileTensor] = field(default_factory=dict)

    def original(self) -> "Plan":
        """The unquantized model, with stacks of experts split as `load` splits them."""
        return Plan(unstack(self.source, "any"))

    def with_layers(self, change: Callable[[LayerPlan], LayerPlan]) -> "Plan":
        """The same, with each layer changed."""
        return dataclasses.replace(self, layers={n: change(x) for n, x in self.layers.items()})

    def with_values(self, values: Producer) -> "Plan":
        """The same, with all codes and scales from another producer."""
        return self.with_layers(lambda layer: layer._replace(values=values))

    def with_cache(self, scales: Mapping[str, float]) -> "Plan":
        """The same, with these scales for cached keys and values."""
        cache = {
            name: FileTensor(name, "float32", (), 4, content=np.float32(value).tobytes())
            for name, value in scales.items()
        }
        return dataclasses.replace(self, cache=cache)
