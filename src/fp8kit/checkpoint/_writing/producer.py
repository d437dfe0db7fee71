"""How the writer gets a layer's codes and scales. It does not know how they are chosen."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, tensor_divisor
from fp8kit.checkpoint._files import FileTensor, views
from fp8kit.checkpoint._files.tiles import Window
from fp8kit.checkpoint._writing.assignment import AssignedLayer
from fp8kit.checkpoint._writing.pieces import Pieces
from fp8kit.checkpoint._writing.steps import Job, Sink, Step


class Produced(NamedTuple):
    """A quantized layer, or a rectangle of it.

    Attributes:
        weight: NumPy arrays under the layer's scheme, or unsigned integers with the same bits.
        corner: The row and column of the layer at which it starts. Along each axis it is whole
            blocks, or lies within one block and has the same scale as the rest of that. Under a
            per-tensor scheme, one long row may run on into the rows below.
        extra_scales: Values for the layer's `parts.extra_scales`, by role. They multiply, and the
            tensor scale is the weight's own unless it is given here.
        squares: The sums of squares of its error and of its original, if they are known.
    """

    weight: ScaledArray
    corner: tuple[int, int] = (0, 0)
    extra_scales: Mapping[str, float] = {}
    squares: tuple[float, float] | None = None


class Producer(Protocol):
    """A way to choose codes and scales. It must pickle, and give the same bytes on every run."""

    @property
    def name(self) -> str:
        """With any settings: a run resumes only under the same name."""

    def produce(self, layer: AssignedLayer) -> Iterator[Callable[[], Produced]]:
        """Calls whose results cover the layer. A few run at once, so their size bounds memory."""


@dataclass(frozen=True)
class Produce(Step):
    """Writes what a producer makes of one layer. `result` is the layer's codes."""

    layer: AssignedLayer
    producer: Producer
    is_scanned = False  # a producer refuses NaN itself

    @property
    def results(self) -> tuple[FileTensor, ...]:
        return self.result, self.layer.parts.scale, *self.layer.parts.extra_scales.values()

    def jobs(self, sink: Sink) -> Iterator[Job]:
        calls, room = self.producer.produce(self.layer), _LayerSink(self.layer, sink)
        return (functools.partial(self._store, room, call) for call in calls)

    def _store(self, room: "_LayerSink", call: Callable[[], Produced]) -> int:
        room.put(piece := call())
        if piece.squares:
            room.sink.note_error(self.source, *piece.squares)
        return int(piece.weight.data.size) * self.source.nbytes // self.source.size


class _LayerSink:
    """Stores the pieces of one layer in its dialect's layout."""

    def __init__(self, layer: AssignedLayer, sink: Sink) -> None:
        self.sink, self._layer, self._form = sink, layer, layer.parts.packed
        self._pieces = Pieces(layer.weight, layer.scheme)
        self._grid = geometry.scale_shape(layer.scheme, layer.weight.shape)
        # Swizzled scales are scattered over the whole tensor, so they are written at the end.
        self._scales = (
            np.empty(self._grid, np.uint8) if self._form and self._form.swizzled else None
        )

    def put(self, piece: Produced) -> None:
        weight, (row, column), extra_scales, _ = piece
        parts, form, shape = self._layer.parts, self._form, self._layer.weight.shape
        self._pieces.require_fit(weight, (row, column))
        codes, per_byte = weight.data, 2 if form else 1
        if form:
            codes = views.pack(codes.view(np.uint8), form.high_first)
        window = Window.at(row, column // per_byte, codes, shape[1] // per_byte)
        self.sink.write_window(parts.codes, window, codes)

        height, width = geometry.block_shape(self._layer.scheme, shape)
        rows, columns, _ = window = Window.at(
            row // height, column // width, weight.scale, self._grid[1]
        )
        if self._scales is None:
            self.sink.write_window(parts.scale, window, weight.scale)
        else:
            self._scales[rows.start : rows.stop, columns.start : columns.stop] = weight.scale.view(
                np.uint8
            )
        if self._pieces.add(weight, (row, column)) and self._scales is not None:
            self.sink.write(parts.scale, views.swizzle(self._scales), 0)

        if weight.tensor_scale is not None and not (row or column):
            extra_scales = {"tensor": float(weight.tensor_scale), **extra_scales}
        for role, value in extra_scales.items():
            stored = np.array([1 / value if form and form.divides else value], np.float32)
            self.sink.write(parts.extra_scales[role], stored, 0)


def tensor_scale_for(scheme: Scheme, amax: float) -> float:
    """The tensor scale of a layer that is written, given the largest magnitude among its peers.

    It is rounded up to a power of two. A multiplier and a divisor then mean the same, and every
    value is exact in bfloat16, so that all loaders agree.
    """
    wanted = max(amax / tensor_divisor(scheme), 2.0**-126) if amax else 1.0
    fraction, exponent = math.frexp(wanted)
    return math.ldexp(1, exponent - (fraction == 0.5))
