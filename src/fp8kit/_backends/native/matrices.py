"""A product's factor in host memory, which can be sliced and widened a part at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native.calls import convert, plain_cast, plain_words, report
from fp8kit._backends.native.methods import Factor
from fp8kit._backends.native.settings import FOUND_BAD_CODE
from fp8kit._backends.protocol import NO_RANDOM, Operand, Parts
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, unpacked_scheme

Floats = npt.NDArray[np.float32]

_ONE = np.ones((), np.float32)


class Matrices(NamedTuple):
    """A batch of matrices. Its axes are the batch's, then the result's rows or columns, then K.

    Without a scheme there is one block, whose scale is 1. Packed data has two elements in each
    byte along `packed_axis`, which is -1 or -2.
    """

    data: npt.NDArray[Any]
    element: Element
    scales: npt.NDArray[Any]
    block: Shape
    scheme: Scheme | None
    tensor_scale: Floats | None = None
    packed_axis: int | None = None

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
        scheme, whole = parts.scheme, parts.tensor_scale
        if whole is not None:
            whole = plain_words(library.host(whole)).view(np.float32)
        axis = geometry.packed_axis(scheme) if scheme and scheme.packed else None
        return Matrices(data, element, scales, block, scheme, whole, axis)

    @staticmethod
    def of_floats(values: Floats) -> Matrices:
        return Matrices(values, "float32", _ONE.reshape((1,) * values.ndim), values.shape, None)

    @property
    def shape(self) -> Shape:
        """That of the elements."""
        if self.packed_axis is None:
            return self.data.shape
        *batch, outer, depth = self.data.shape
        return (*batch, outer, 2 * depth) if self.packed_axis == -1 else (*batch, 2 * outer, depth)

    @property
    def factor(self) -> Factor:
        """What the choice of a method depends on."""
        data = self.data
        element = self.element if data.dtype.isnative and self.packed_axis != -2 else None
        steps = [stride / data.itemsize for stride in data.strides[-2:]]
        return Factor.of(element, self.scheme, self.shape, steps, self.block[-1])

    @property
    def is_along_k(self) -> bool:
        """Whether neighbours in memory, or in a byte, are neighbours along K."""
        if self.packed_axis:
            return self.packed_axis == -1
        (outer, depth), (across, along) = self.data.shape[-2:], self.data.strides[-2:]
        return outer == 1 or (depth > 1 and abs(along) <= abs(across))

    def swapped(self) -> Matrices:
        """A view with the last two axes exchanged."""
        *batch, outer, depth = self.block
        block, axis = (*batch, depth, outer), self.packed_axis and -3 - self.packed_axis
        data, scales = self.data.mT, self.scales.mT
        return Matrices(data, self.element, scales, block, self.scheme, self.tensor_scale, axis)

    def first(self) -> Matrices:
        """The first matrix of the batch."""
        at = (0,) * (self.data.ndim - 2)
        return self._replace(data=self.data[at], scales=self.scales[at], block=self.block[-2:])

    def broadcast(self, batch: Shape) -> Matrices:
        """A view with this batch."""
        data = np.broadcast_to(self.data, (*batch, *self.data.shape[-2:]))
        sizes = zip(self.block, self.data.shape, batch, strict=False)
        block = (*(full if n == 1 else b for b, n, full in sizes), *self.block[-2:])
        return self._replace(data=data, block=block)

    def part(self, spans: tuple[slice, ...]) -> Matrices:
        """A slice. Each span must start a block or lie inside one; axes of size 1 are broadcast."""
        sizes = zip(spans, self.shape, strict=True)
        spans = tuple(slice(0, 1) if size == 1 else span for span, size in sizes)
        blocks = zip(spans, self.block, strict=True)
        scales = self.scales[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in blocks)]
        block = tuple(min(n, s.stop - s.start) for s, n in zip(spans, self.block, strict=True))
        if (axis := self.packed_axis) is None:
            return self._replace(data=self.data[spans], scales=scales, block=block)
        stored, (start, stop) = list(spans), (spans[axis].start, spans[axis].stop)
        stored[axis] = slice(start // 2, -(-stop // 2))
        part = self._replace(data=self.data[*stored], scales=scales, block=block)
        if start % 2 == stop % 2 == 0:
            return part
        assert self.scheme is not None
        inside = np.arange(stop - start) + start % 2
        codes = packing.unpack(part.data.view(np.uint8), axis).take(inside, axis)
        return part._replace(data=codes, scheme=unpacked_scheme(self.scheme), packed_axis=None)

    def stacked(self) -> Matrices | None:
        """All rows of the batch as one matrix, or None if that would need a copy."""
        *leading, depth = self.data.shape
        if self.packed_axis == -2:
            return None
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

    def along_k(self) -> Matrices:
        """The same, with unpacked codes copied if their neighbours in memory do not lie along K."""
        if self.is_along_k or not isinstance(format := self.element, Format):
            return self
        codes = np.empty(self.data.shape, np.uint8)
        convert("encode", self.data, format, plain_cast(format), codes, format)  # a fast transpose
        return self._replace(data=codes)

    def packed(self, scheme: Scheme) -> Matrices:
        """A copy of unpacked codes with two to a byte, and with scales for each line."""
        codes, (*batch, height, width) = self.along_k().data.view(np.uint8), self.block
        if codes.max() > 15:
            report(FOUND_BAD_CODE, scheme.format, scheme.format)
        scales = np.ascontiguousarray(self.scales.take(np.arange(codes.shape[-2]) // height, -2))
        parts = packing.pack(codes), self.element, scales, (*batch, 1, width)
        return Matrices(*parts, scheme, self.tensor_scale, -1)

    def widen(self, values: Floats, streamed: bool = False) -> Floats:
        """Write the scaled values into a C-ordered float32 array. Any packing must be along K."""
        if not isinstance(self.element, Format):
            np.copyto(values, self.data, casting="unsafe")
            return values
        verb, cast = "dequantize" if self.scheme else "decode", plain_cast(self.element)
        scales = plain_words(self.scales) if self.scheme else None
        scaling = NO_RANDOM, self.scheme, scales, self.block
        data = np.ascontiguousarray(self.data) if self.packed_axis else self.data
        factor = 1.0 if self.tensor_scale is None else self.tensor_scale.item()
        convert(verb, data, self.element, cast, values, "float32", *scaling, streamed, factor)
        return values


def host_floats(x: Operand) -> Floats:
    """A float32 copy of an array on the CPU."""
    shape = tuple(x.array.shape)
    return Matrices.of(Parts(x), len(shape)).widen(np.empty(shape, np.float32))
