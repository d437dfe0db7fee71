"""A product's factor in host memory, which can be sliced and widened a part at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native.calls import convert, plain_cast, plain_words
from fp8kit._backends.protocol import NO_RANDOM, Operand, Parts
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape

Floats = npt.NDArray[np.float32]

_ONE = np.ones((), np.float32)


class Matrices(NamedTuple):
    """A batch of matrices. Its axes are the batch's, then the result's rows or columns, then K.

    Without a scheme there is one block, whose scale is 1.
    """

    data: npt.NDArray[Any]
    element: Element
    scales: npt.NDArray[Any]
    block: Shape
    scheme: Scheme | None

    @staticmethod
    def of(parts: Parts, rank: int) -> Matrices:
        """View an operand's memory, with axes of size 1 added in front up to this rank."""
        array, element, library = parts.data
        data = library.host(array)
        if isinstance(element, str):
            data = data.view(NUMPY.dtype(element).newbyteorder(data.dtype.byteorder))
        scales = _ONE if parts.scale is None else library.host(parts.scale)
        if not scales.dtype.isnative:
            scales = plain_words(scales)
        block = (1,) * (rank - data.ndim) + parts.block
        if scales.ndim < rank:
            data, scales = (each[(None,) * (rank - each.ndim) + (...,)] for each in (data, scales))
        return Matrices(data, element, scales, block, parts.scheme)

    @staticmethod
    def of_floats(values: Floats) -> Matrices:
        return Matrices(values, "float32", _ONE.reshape((1,) * values.ndim), values.shape, None)

    @property
    def is_along_k(self) -> bool:
        """Whether neighbours in memory are neighbours along K."""
        (outer, depth), (across, along) = self.data.shape[-2:], self.data.strides[-2:]
        return outer == 1 or (depth > 1 and abs(along) <= abs(across))

    def swapped(self) -> Matrices:
        """A view with the last two axes exchanged."""
        *batch, outer, depth = self.block
        block = (*batch, depth, outer)
        return Matrices(self.data.mT, self.element, self.scales.mT, block, self.scheme)

    def broadcast(self, batch: Shape) -> Matrices:
        """A view with this batch."""
        data = np.broadcast_to(self.data, (*batch, *self.data.shape[-2:]))
        sizes = zip(self.block, self.data.shape, data.shape, strict=True)
        return self._replace(data=data, block=tuple(full if n == 1 else b for b, n, full in sizes))

    def part(self, spans: tuple[slice, ...]) -> Matrices:
        """A slice. Each span must start a block or lie inside one; axes of size 1 are broadcast."""
        sizes = zip(spans, self.data.shape, strict=True)
        spans = tuple(slice(0, 1) if size == 1 else span for span, size in sizes)
        data = self.data[spans]
        blocks = zip(spans, self.block, strict=True)
        scales = self.scales[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in blocks)]
        return self._replace(
            data=data, scales=scales, block=tuple(map(min, self.block, data.shape))
        )

    def stacked(self) -> Matrices | None:
        """All rows of the batch as one matrix, or None if that would need a copy."""
        *leading, depth = self.data.shape
        if self.scales.shape[:-1] == tuple(leading):
            height = 1
        elif set(self.scales.shape[:-1]) == {1}:
            height = math.prod(leading)
        else:
            return None
        try:
            data = self.data.reshape(-1, depth, copy=False)
        except ValueError:
            return None
        scales = self.scales.reshape(-1, self.scales.shape[-1])
        return self._replace(data=data, scales=scales, block=(height, self.block[-1]))

    def widen(self, values: Floats, streamed: bool = False) -> Floats:
        """Write the scaled values into a C-ordered float32 array of the data's shape."""
        if not isinstance(self.element, Format):
            np.copyto(values, self.data, casting="unsafe")
            return values
        verb, cast = "dequantize" if self.scheme else "decode", plain_cast(self.element)
        scales = plain_words(self.scales) if self.scheme else None
        scaling = NO_RANDOM, self.scheme, scales, self.block
        convert(verb, self.data, self.element, cast, values, "float32", *scaling, streamed)
        return values


def host_floats(x: Operand) -> Floats:
    """A float32 copy of an array on the CPU."""
    shape = tuple(x.array.shape)
    return Matrices.of(Parts(x), len(shape)).widen(np.empty(shape, np.float32))
