"""How each tensor of a result is made. A step yields small pieces of work, to run in any order."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import _numbers
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored, Words
from fp8kit.checkpoint._tiles import Tile, Window, spans, tiles

# Does some work, and returns how many bytes of the step's source that covered.
Piece: TypeAlias = Callable[[], int]


class BadValuesError(CheckpointError):
    """A weight's values rule out the run, so resuming it is of no use."""


class Sink(Protocol):
    """The shard that is being made."""

    maxima: dict[str, float]  # of the tensors that have been scanned for a shared scale

    def write(self, tensor: Stored, words: Words, start: int) -> None:
        """Store a contiguous array from a tensor's byte `start` on."""

    def note_error(self, tensor: Stored, error: float, norm: float) -> None:
        """Add to the sums of squares of a tensor's error and of its original."""


@dataclass(frozen=True)
class Step:
    """Copies `source` to `result`, widening it if their types differ."""

    source: Stored
    result: Stored

    @property
    def results(self) -> tuple[Stored, ...]:
        return (self.result,)

    def pieces(self, sink: Sink) -> Iterator[Piece]:
        source, result = self.source, self.result

        def copy(start: int, count: int) -> int:
            sink.write(result, source._replace(element="uint8").read(start, count), start)
            return count

        def widen(start: int, count: int) -> int:
            words = source.read(start, count)
            wide = _numbers.widen(words, source.element, str(result.element))
            sink.write(result, wide, start * wide.itemsize)
            return words.nbytes

        work, total = (
            (copy, source.nbytes) if source.element == result.element else (widen, source.size)
        )
        return (functools.partial(work, *span) for span in spans(total))


@dataclass(frozen=True)
class Dequantize(Step):
    """Multiplies the codes in `source` by their scales."""

    scale: Stored
    scheme: Scheme

    def pieces(self, sink: Sink) -> Iterator[Piece]:
        def work(tile: Tile) -> int:
            codes, scale = tile.data.read(self.source, "data"), tile.scale.read(self.scale, "scale")
            scheme = _in_matrix(self.scheme, tile.block)
            if self.result.element == "float16":
                self._require_range(_numbers.dequantize(codes, scale, scheme, "float32"))
            values = _numbers.dequantize(codes, scale, scheme, str(self.result.element))
            _write(sink, self.result, tile.data, values)
            return codes.nbytes

        return (functools.partial(work, tile) for tile in tiles(self.source.shape, self.scheme))

    def _require_range(self, products: Words) -> None:
        # Up to 2^16 is what float16's own largest value can round to in FP8.
        if (top := _numbers.largest(products, "float32")) > 2**16:
            raise BadValuesError(
                f"{self.source.name} reaches {top:g}, which float16 would clip to 65504: "
                "use --dtype bfloat16 or float32"
            )


@dataclass(frozen=True)
class Quantize(Step):
    """Makes codes and `scale` of a matrix. A per-tensor scale covers all of `peers`."""

    scale: Stored
    scheme: Scheme
    peers: tuple[Stored, ...]

    @property
    def results(self) -> tuple[Stored, ...]:
        return self.result, self.scale

    def pieces(self, sink: Sink) -> Iterator[Piece]:
        given = None
        if self.scheme.block is None:
            for peer in self.peers:
                if peer.name not in sink.maxima:
                    sink.maxima[peer.name] = _largest(peer, 0, peer.size)
            given = self._scale_for(max(sink.maxima[peer.name] for peer in self.peers))
        for tile in tiles(self.source.shape, self.scheme):
            rows, columns, width = tile.data
            long_row = self.scheme.block is not None and len(columns) < width == tile.block[1]
            if long_row and columns.start == 0:  # it is longer than any tile, so it is read twice
                given = self._scale_for(_largest(self.source, rows.start * width, width))
            yield functools.partial(self._work, sink, tile, given)

    def _scale_for(self, amax: float) -> Words:
        return _numbers.quantize(np.array([[amax]]).view(np.uint64), "float64", self.scheme)[1]

    def _work(self, sink: Sink, tile: Tile, given: Words | None) -> int:
        words, element = tile.data.read(self.source, "data"), self.source.element
        scheme = _in_matrix(self.scheme, tile.block)
        codes, scale = _numbers.quantize(words, element, scheme, given)
        error, norm = _numbers.squared_error(words, element, codes, scale, scheme)
        if not math.isfinite(error):
            raise _not_finite(self.source)
        _write(sink, self.result, tile.data, codes)
        _write(sink, self.scale, tile.scale, scale)
        sink.note_error(self.result, error, norm)
        return words.nbytes


@functools.lru_cache(maxsize=64)
def _in_matrix(scheme: Scheme, block: tuple[int, int]) -> Scheme:
    return dataclasses.replace(scheme, block=block)


def _write(sink: Sink, tensor: Stored, window: Window, words: Words) -> None:
    for part, start in window.runs(words):
        sink.write(tensor, part, start)


def _largest(tensor: Stored, start: int, count: int) -> float:
    found = [_numbers.largest(tensor.read(*span), tensor.element) for span in spans(count, start)]
    if not all(map(math.isfinite, found)):
        raise _not_finite(tensor)
    return max(found)


def _not_finite(tensor: Stored) -> BadValuesError:
    return BadValuesError(
        f"{tensor.name} holds NaN or Inf, which no scale can represent: "
        f"repair the model, or keep the layer as it is with --skip {tensor.module}"
    )
