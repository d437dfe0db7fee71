"""Wide tensors whose values are worked out as they are read, a few rows at a time."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from fp8kit._spec import geometry
from fp8kit._spec.elements import Element, size_of
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers

Floats: TypeAlias = npt.NDArray[np.float32]


class Values(Protocol):
    """A tensor's values. All its axes but the last count as rows."""

    def rows(self, first: int, count: int) -> Floats:
        """A new array with these rows."""


def as_tensor(values: Values, like: FileTensor, element: Element = "float32") -> FileTensor:
    """A tensor that holds these values, with the name, the shape and the shard of another."""
    size = size_of(element)
    view = _Rounded(values, element, _columns(like) * size)
    return FileTensor(like.name, element, like.shape, like.size * size, like.path, view=view)


@dataclass(frozen=True)
class Wide:
    """The values of a tensor that has no scales."""

    tensor: FileTensor

    def rows(self, first: int, count: int) -> Floats:
        return numbers.floats(_read_rows(self.tensor, first, count), self.tensor.element).copy()


@dataclass(frozen=True)
class Dequantized:
    """The codes of a matrix, times their scales."""

    layer: Layer

    def rows(self, first: int, count: int) -> Floats:
        weight, scale, scheme, *_ = self.layer
        height, width = geometry.block_shape(scheme, weight.shape)
        blocks = np.arange(first, first + count) // height
        top, bottom = int(blocks[0]), int(blocks[-1])
        scales = _read_rows(scale, top, bottom - top + 1)[blocks - top]
        by_rows = dataclasses.replace(scheme, block=(1, width), packed=False)
        codes = _read_rows(weight, first, count)
        products = numbers.dequantize(codes, scales, by_rows, "float32", self.layer.factor)
        return products.view(np.float32).copy()


@dataclass(frozen=True)
class Sum:
    """A weight with an adapter's update added."""

    weight: Values
    update: Values

    def rows(self, first: int, count: int) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):  # the writer refuses NaN and Inf
            return self.weight.rows(first, count) + self.update.rows(first, count)


@dataclass(frozen=True)
class Difference:
    """What training has added to a copy of a weight."""

    trained: Values
    weight: Values

    def rows(self, first: int, count: int) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.trained.rows(first, count) - self.weight.rows(first, count)


@dataclass(frozen=True)
class _Rounded:
    """The bytes of values that are rounded to nearest in a wide type."""

    values: Values
    element: Element
    width: int

    def rows(self, first: int, count: int) -> RawArray:
        values = self.values.rows(first, count)
        if self.element != "bfloat16":
            with np.errstate(over="ignore"):
                return values.astype(str(self.element), copy=False).view(np.uint8)
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return rounded.astype(np.uint16).view(np.uint8)


def _columns(tensor: FileTensor) -> int:
    return math.prod(tensor.shape[-1:])


def _read_rows(tensor: FileTensor, first: int, count: int) -> RawArray:
    width = _columns(tensor)
    return tensor.read(first * width, count * width).reshape(count, width)
