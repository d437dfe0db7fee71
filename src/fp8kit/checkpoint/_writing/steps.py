"""How each tensor of a result is made. A step yields small jobs, to run in any order."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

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


@dataclass(frozen=True)
class Step:
    """Copies `source` to `result`, widening it if their types differ."""

    source: FileTensor
    result: FileTensor
    is_scanned: ClassVar[bool] = True  # whether the writer looks for NaN in what it writes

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
