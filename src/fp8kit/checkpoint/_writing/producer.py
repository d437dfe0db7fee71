"""How the writer gets a layer's codes and scales. It does not know how they are chosen."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit.checkpoint._files import FileTensor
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
        extra_scales: Values for the layer's `parts.extra_scales`, by role.
        squares: The sums of squares of its error and of its original, if they are known.
    """

    weight: ScaledArray
    corner: tuple[int, int] = (0, 0)
    extra_scales: Mapping[str, float] = {}
    squares: tuple[float, float] | None = None


class Producer(Protocol):
    """A way to choose codes and scales. It must pickle, and give the same bytes on every run."""

    name: str  # with any settings: a run resumes only under the same name

    def produce(self, layer: AssignedLayer) -> Iterator[Callable[[], Produced]]:
        """Calls whose results cover the layer. A few run at once, so their size bounds memory."""


@dataclass(frozen=True)
class Produce(Step):
    """Writes what a producer makes of one layer. `result` is the layer's codes."""

    layer: AssignedLayer
    producer: Producer

    @property
    def results(self) -> tuple[FileTensor, ...]:
        return self.result, self.layer.parts.scale, *self.layer.parts.extra_scales.values()

    def jobs(self, sink: Sink) -> Iterator[Job]:
        calls, pieces = self.producer.produce(self.layer), Pieces(self.source, self.layer.scheme)
        return (functools.partial(self._store, sink, pieces, call) for call in calls)

    def _store(self, sink: Sink, pieces: Pieces, call: Callable[[], Produced]) -> int:
        weight, (row, column), extra_scales, squares = call()
        scheme, parts, shape = self.layer.scheme, self.layer.parts, self.source.shape
        pieces.add(weight, (row, column))
        height, width = geometry.block_shape(scheme, shape)
        scales = Window.at(row // height, column // width, weight.scale, -(-shape[1] // width))
        sink.write_window(parts.codes, Window.at(row, column, weight.data, shape[1]), weight.data)
        sink.write_window(parts.scale, scales, weight.scale)
        for role, value in extra_scales.items():
            sink.write(parts.extra_scales[role], np.array([value], np.float32), 0)
        if squares:
            sink.note_error(self.result, *squares)
        return int(weight.data.size) * self.source.nbytes // self.source.size
