"""Cuts a tensor into rectangles of bounded size that respect its blocks."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, Shape
from fp8kit.checkpoint._files.safetensors import FileTensor, RawArray
from fp8kit.checkpoint._files.scratch import scratch

# In elements. A tile is larger than usual only to keep whole rows, which are one read and write.
USUAL = 1 << 21
LARGEST = 1 << 22


class Window(NamedTuple):
    """A rectangle of a tensor that is seen as a matrix of `width` columns."""

    rows: range
    columns: range
    width: int

    @staticmethod
    def at(row: int, column: int, matrix: RawArray, width: int) -> "Window":
        """The rectangle that a matrix covers from a corner on."""
        rows, columns = matrix.shape
        return Window(range(row, row + rows), range(column, column + columns), width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def runs(self, words: RawArray) -> Iterator[tuple[RawArray, int]]:
        """The parts of its array that are contiguous in the tensor, with their offsets."""
        whole = len(self.columns) == self.width
        for part, row in zip([words] if whole else words, self.rows, strict=False):
            yield part, (row * self.width + self.columns.start) * words.itemsize

    def read(self, tensor: FileTensor, purpose: str) -> RawArray:
        """Read this window's elements into scratch memory."""
        words = scratch(purpose, self.shape, tensor.element)
        for part, start in self.runs(words):
            tensor.read_into(part, start)
        return words


class WeightTile(NamedTuple):
    """Along each axis, whole blocks or a part of one. `scheme` has their shape as a matrix's."""

    data: Window
    scale: Window
    scheme: Scheme

    def corner(self, width: int) -> tuple[int, int]:
        """Where it starts in a matrix of this width, which under one scale it sees as one row."""
        return divmod(self.data.rows.start * self.data.width + self.data.columns.start, width)


def tiles(shape: Shape, scheme: Scheme) -> Iterator[WeightTile]:
    """Tiles that cover a tensor of any rank."""
    if 0 in shape:
        return
    block = geometry.block_shape(scheme, shape)
    if block == shape:
        shape = block = (math.prod(shape),)
    shape, block = (1, *shape), (1, *block)
    if set(block[:-1]) == {1}:
        shape, block = (math.prod(shape[:-1]), shape[-1]), (1, block[-1])
    *counts, scale_height, scale_width = (-(-n // b) for n, b in zip(shape, block, strict=True))
    height, width = shape[-2:]
    in_matrix = dataclasses.replace(scheme, block=block[-2:], packed=False)
    most_rows = max(min(block[-2], 128), USUAL // width)
    most_columns = min(USUAL, LARGEST // most_rows)
    for number, index in enumerate(itertools.product(*map(range, shape[:-2]))):
        scale_number = 0
        for position, size, count in zip(index, block, counts, strict=False):
            scale_number = scale_number * count + position // size
        for rows, scale_rows in _cuts(height, block[-2], most_rows):
            for columns, scale_columns in _cuts(width, block[-1], most_columns):
                yield WeightTile(
                    Window(_shift(rows, number * height), columns, width),
                    Window(
                        _shift(scale_rows, scale_number * scale_height), scale_columns, scale_width
                    ),
                    in_matrix,
                )


def _cuts(length: int, block: int, most: int) -> Iterator[tuple[range, range]]:
    """Ranges along one axis of at most `most` elements, each with the range of its blocks."""
    step = length if length <= most else max(most // block, 1) * block
    for first in range(0, length, step):
        end = min(first + step, length)
        for start in range(first, end, most):
            stop = min(start + most, end)
            yield range(start, stop), range(start // block, -(-stop // block))


def _shift(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def spans(count: int, start: int = 0) -> Iterator[tuple[int, int]]:
    """The start and length of each piece of a flat run."""
    for first in range(start, start + count, USUAL):
        yield first, min(USUAL, start + count - first)
