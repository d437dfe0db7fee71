"""Puts experts back into the stacks that a plain model has."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers
from fp8kit.checkpoint._files.tiles import WeightTile, Window, tiles
from fp8kit.checkpoint._writing.steps import Dequantize, Job, Sink, Step


@dataclass(frozen=True)
class Restack(Step):
    """Writes the matrices that other steps make into one 3-D tensor.

    `parts` has a list for each expert. Its matrices come to stand one below the other, or side by
    side if they are `transposed`.
    """

    parts: list[list[Step]]
    transposed: bool = True

    @property
    def work(self) -> int:
        return sum(part.work for expert in self.parts for part in expert)

    def jobs(self, sink: Sink) -> Iterator[Job]:
        for number, expert in enumerate(self.parts):
            for position, part in enumerate(expert):
                rows, columns = part.result.shape
                offset = (number * len(expert) + position) * part.result.nbytes
                inner: Sink = _Shifting(sink, self.result, offset)
                if self.transposed:
                    inner = _Transposing(sink, self.result, number * columns, position * rows)
                if isinstance(part, Dequantize):
                    yield from part.jobs(inner)
                else:
                    whole_rows = tiles(part.source.shape, scheme_of("channel"))
                    yield from (functools.partial(_copy_tile, inner, part, t) for t in whole_rows)


def _copy_tile(sink: Sink, step: Step, tile: WeightTile) -> int:
    source, result = step.source, step.result
    matrix = stored = tile.data.read(source, "data")
    if source.element != result.element:
        matrix = numbers.widen(stored, source.element, str(result.element))
    sink.write_window(result, tile.data, matrix)
    return stored.nbytes


@dataclass(frozen=True)
class _IntoStack:
    """A sink for one matrix of a stack."""

    sink: Sink
    stack: FileTensor

    def write(self, tensor: FileTensor, words: RawArray, start: int) -> None:
        raise NotImplementedError

    def write_window(self, tensor: FileTensor, window: Window, matrix: RawArray) -> None:
        for run, start in window.runs(matrix):
            self.write(tensor, run, start)

    def note_error(self, tensor: FileTensor, error: float, norm: float) -> None:
        self.sink.note_error(self.stack, error, norm)

    def note_survival(self, tensor: FileTensor, kept: float, whole: float) -> None:
        self.sink.note_survival(self.stack, kept, whole)


@dataclass(frozen=True)
class _Shifting(_IntoStack):
    """Puts the matrix at a byte of the stack."""

    offset: int

    def write(self, tensor: FileTensor, words: RawArray, start: int) -> None:
        self.sink.write(self.stack, words, self.offset + start)


@dataclass(frozen=True)
class _Transposing(_IntoStack):
    """Puts the matrix's transpose at a row and column of the stack."""

    row: int
    column: int

    def write(self, tensor: FileTensor, words: RawArray, start: int) -> None:
        """A run of elements may span rows, so each row's share is placed by itself."""
        rest, (row, column) = words.reshape(-1), divmod(start // words.itemsize, tensor.shape[1])
        while rest.size:
            count = min(rest.size, tensor.shape[1] - column)
            rows = max(1, rest.size // count if count == tensor.shape[1] else 1)
            self._place(row, column, rest[: rows * count].reshape(rows, count))
            rest, row, column = rest[rows * count :], row + rows, 0

    def _place(self, row: int, column: int, matrix: RawArray) -> None:
        window = Window.at(self.row + column, self.column + row, matrix.T, self.stack.shape[2])
        self.sink.write_window(self.stack, window, matrix.T)
