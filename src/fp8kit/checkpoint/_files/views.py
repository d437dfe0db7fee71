"""Tensors that are stored packed or swizzled, seen as plain matrices with a byte an element."""

import math
from dataclasses import dataclass

import numpy as np

from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._files.safetensors import FileTensor, RawArray

_BAND, _GROUP = 128, 4  # the rows and columns of a swizzled tile


def pack(codes: RawArray, high_first: bool = False) -> RawArray:
    """Two codes to a byte along the last axis. The even one is low, unless `high_first`."""
    pairs = np.ascontiguousarray(codes).view("<u2")
    packed: RawArray = pairs << 4 | pairs >> 8 if high_first else pairs | pairs >> 4
    return packed.astype(np.uint8)


def swizzled_shape(rows: int, columns: int) -> Shape:
    """A matrix of scales, padded to whole tiles."""
    return rows + -rows % _BAND, columns + -columns % _GROUP


def swizzle(scales: RawArray) -> RawArray:
    """Byte scales in the order in which Blackwell's tensor cores read them."""
    padded = np.zeros(swizzled_shape(*scales.shape), np.uint8)
    padded[: len(scales), : scales.shape[1]] = scales
    tiles = padded.reshape(-1, 4, 32, padded.shape[1] // _GROUP, _GROUP)
    return np.ascontiguousarray(tiles.transpose(0, 3, 2, 1, 4)).reshape(padded.shape)


@dataclass(frozen=True)
class _Unpacked:
    stored: FileTensor
    width: int
    high_first: bool

    def rows(self, first: int, count: int) -> RawArray:
        packed = np.empty((count, self.width // 2), np.uint8)
        self.stored.read_into(packed, first * self.width // 2)
        wide = packed.astype("<u2")
        pairs: RawArray = (wide << 8 | wide >> 4 if self.high_first else wide << 4 | wide) & 0x0F0F
        return pairs.view(np.uint8)


@dataclass(frozen=True)
class _Unswizzled:
    stored: FileTensor
    width: int

    def rows(self, first: int, count: int) -> RawArray:
        top, groups = first - first % _BAND, -(-self.width // _GROUP)
        tiles = np.empty((-(-(first + count - top) // _BAND), groups, 32, 4, _GROUP), np.uint8)
        self.stored.read_into(tiles, top * groups * _GROUP)
        plain = tiles.transpose(0, 3, 2, 1, 4).reshape(-1, groups * _GROUP)
        return plain[first - top :][:count, : self.width]


def unpacked(
    stored: FileTensor, name: str, element: Element, shape: Shape, high_first: bool = False
) -> FileTensor:
    """The codes that a tensor holds two to a byte, along the last axis of `shape`."""
    view = _Unpacked(stored, shape[-1], high_first)
    return FileTensor(name, element, shape, math.prod(shape), stored.path, view=view)


def unswizzled(stored: FileTensor, shape: Shape) -> FileTensor:
    """The matrix of byte scales that `swizzle` was given."""
    view = _Unswizzled(stored, shape[-1])
    return stored._replace(shape=shape, nbytes=math.prod(shape), offset=0, view=view)
