"""Tensors that are stored packed or swizzled, seen as plain matrices with a byte an element."""

import math
from dataclasses import dataclass

import numpy as np

from fp8kit._backends import packing
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._files.safetensors import FileTensor, RawArray


@dataclass(frozen=True)
class _Unpacked:
    stored: FileTensor
    width: int
    high_first: bool

    def rows(self, first: int, count: int) -> RawArray:
        packed = np.empty((count, self.width // 2), np.uint8)
        self.stored.read_into(packed, first * self.width // 2)
        codes: RawArray = packing.unpack(
            packing.swap_nibbles(packed) if self.high_first else packed
        )
        return codes


@dataclass(frozen=True)
class _Unswizzled:
    stored: FileTensor
    width: int

    def rows(self, first: int, count: int) -> RawArray:
        skipped = first % packing.BAND
        shape = skipped + count, self.width
        tiles = np.empty(packing.swizzled_shape(shape), np.uint8)
        self.stored.read_into(tiles, (first - skipped) * tiles.shape[1])
        scales: RawArray = packing.unswizzle(tiles, shape)[skipped:]
        return scales


def unpacked(
    stored: FileTensor, name: str, element: Element, shape: Shape, high_first: bool = False
) -> FileTensor:
    """The codes that a tensor holds two to a byte, along the last axis of `shape`."""
    view = _Unpacked(stored, shape[-1], high_first)
    return FileTensor(name, element, shape, math.prod(shape), stored.path, view=view)


def unswizzled(stored: FileTensor, shape: Shape) -> FileTensor:
    """The matrix of byte scales that was swizzled."""
    view = _Unswizzled(stored, shape[-1])
    return stored._replace(shape=shape, nbytes=math.prod(shape), offset=0, view=view)
