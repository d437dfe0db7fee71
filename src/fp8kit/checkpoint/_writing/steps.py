"""How each tensor of a result is made. A step yields small jobs, to run in any order."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers
from fp8kit.checkpoint._files.tiles import WeightTile, Window, spans, tiles
from fp8kit.checkpoint._results import CheckpointError

# Does some work, and returns how many bytes of the step's source that covered.
Job: TypeAlias = Callable[[], int]


class BadValuesError(CheckpointError):
    """A weight's values rule out the run, so resuming it is of no use."""


class Sink(Protocol):
    """The shard that is being made."""

    def write(self, tensor: FileTensor, words: RawArray, start: int) -> None:
        """Store a contiguous array from a tensor's byte `start` on."""

    def write_window(self, tensor: FileTensor, window: Window, matrix: RawArray) -> None:
        """Store a rectangle of a tensor."""

    def note_error(self, tensor: FileTensor, error: float, norm: float) -> None:
        """Add to the sums of squares of a tensor's error and of its original."""

    def note_survival(self, tensor: FileTensor, kept: float, whole: float) -> None:
        """Add to the sums that `survival` gives."""


def survival(before: RawArray, after: RawArray, update: RawArray) -> tuple[float, float]:
    """Two sums whose ratio is the share of an update that is in the change of some values."""
    wanted = update.astype(np.float64)
    return float(((after - before) * wanted).sum()), float(np.square(wanted).sum())


@dataclass(frozen=True)
class Step:
    """Copies `source` to `result`, widening it if their types differ."""

    source: FileTensor
    result: FileTensor

    @property
    def is_scanned(self) -> bool:
        """Whether the writer looks for NaN in what it writes."""
        return True

    @property
    def results(self) -> tuple[FileTensor, ...]:
        return (self.result,)

    @property
    def work(self) -> int:
        """The bytes that its jobs count."""
        return self.source.nbytes

    def jobs(self, sink: Sink) -> Iterator[Job]:
        source, result = self.source, self.result

        def copy(start: int, count: int) -> int:
            source.read_into(content := np.empty(count, np.uint8), start)
            sink.write(result, content, start)
            return count

        def widen(start: int, count: int) -> int:
            words = source.read(start, count)
            wide = numbers.widen(words, source.element, str(result.element))
            sink.write(result, wide, start * wide.itemsize)
            return words.nbytes

        work, total = (
            (copy, source.nbytes) if source.element == result.element else (widen, source.size)
        )
        return (functools.partial(work, *span) for span in spans(total))


@dataclass(frozen=True)
class Merge(Step):
    """Copies a wide tensor that is the rounded sum of two in float32, and notes what survived."""

    before: FileTensor
    update: FileTensor

    def jobs(self, sink: Sink) -> Iterator[Job]:
        def copy(start: int, count: int) -> int:
            words = self.source.read(start, count)
            sink.write(self.result, words, start * words.itemsize)
            before, update = (
                x.read(start, count).view(np.float32) for x in (self.before, self.update)
            )
            after = numbers.floats(words, self.source.element)
            with np.errstate(invalid="ignore"):  # `force` lets NaN and Inf through
                sink.note_survival(self.source, *survival(before, after, update))
            return words.nbytes

        return (functools.partial(copy, *span) for span in spans(self.source.size))


@dataclass(frozen=True)
class Dequantize(Step):
    """Multiplies the codes in `source` by their scales."""

    scale: FileTensor
    scheme: Scheme
    factor: float = 1.0  # the tensor scale

    def jobs(self, sink: Sink) -> Iterator[Job]:
        def work(tile: WeightTile) -> int:
            codes, scale = tile.data.read(self.source, "data"), tile.scale.read(self.scale, "scale")
            if self.result.element == "float16":
                self._require_range(
                    numbers.dequantize(codes, scale, tile.scheme, "float32", self.factor)
                )
            values = numbers.dequantize(
                codes, scale, tile.scheme, str(self.result.element), self.factor
            )
            sink.write_window(self.result, tile.data, values)
            return codes.nbytes

        return (functools.partial(work, tile) for tile in tiles(self.source.shape, self.scheme))

    def _require_range(self, products: RawArray) -> None:
        # Up to 2^16 is what float16's own largest value can round to in FP8.
        if (top := numbers.largest(products, "float32")) > 2**16:
            raise BadValuesError(
                f"{self.source.name} reaches {top:g}, which float16 would clip to 65504: "
                "use `dtype='bfloat16'` or `dtype='float32'`"
            )
