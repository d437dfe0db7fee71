"""One side of a product, in the one layout that the audit works on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fp8kit._ops.host import HostArray, parts_to_host, to_host
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.testing._matmul.precision import Precision, Reals

Indices: TypeAlias = npt.NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Factor:
    """Matrices of lines that run along K: the rows of `a`, or the columns of `b`.

    Attributes:
        words: The elements' bits, of shape (matrices, lines, K).
        element: The type that they are read as.
        stored: A scale for each block of each matrix. An operand without scales has ones.
        block: The lines and the length of K that share a scale.
        tensor_scale: What every stored scale is multiplied by.
        packed_axis: The axis of `words` along which two elements shared a byte, if any did.
        rounding: A type that the values are rounded to once they are scaled.
    """

    words: npt.NDArray[Any]
    element: Element
    stored: HostArray
    block: tuple[int, int]
    tensor_scale: float = 1.0
    packed_axis: int | None = None
    rounding: Precision | None = None

    @cached_property
    def scale(self) -> npt.NDArray[np.float32]:
        """What each block's elements are multiplied by."""
        return np.asarray(self.stored.values(np.float32) * np.float32(self.tensor_scale))

    @property
    def length(self) -> int:
        """K, the length of the axis that is summed over."""
        return int(self.words.shape[2])

    @property
    def is_scaled(self) -> bool:
        """Whether the scales change anything."""
        return bool((self.scale != 1).any())

    def grid(self, block: tuple[int, int]) -> tuple[int, int]:
        """How many blocks of this shape a matrix has, across its lines and along K."""
        return -(-self.words.shape[1] // block[0]), -(-self.length // block[1])

    def with_words(self, words: npt.NDArray[Any], block: tuple[int, int] | None = None) -> Factor:
        """The factor with other scales of the stored type, and perhaps for other blocks."""
        return replace(self, stored=self.stored._replace(words=words), block=block or self.block)

    def with_scales(self, scales: npt.NDArray[np.float32]) -> Factor:
        """The factor with these in place of its stored scales."""
        return replace(self, stored=to_host(scales))

    def take(self, matrices: Indices, lines: Indices) -> Factor:
        """A factor of only these lines of these matrices."""
        scales = self.stored.words[np.ix_(matrices, lines // self.block[0])]
        taken = self.with_words(scales, (1, self.block[1]))
        return replace(taken, words=self.words[np.ix_(matrices, lines)])

    def head(self, length: int) -> Factor:
        """The factor with K cut to `length`."""
        blocks = -(-length // self.block[1])
        return replace(
            self.with_words(self.stored.words[..., :blocks]), words=self.words[..., :length]
        )

    def elements(self) -> npt.NDArray[np.float32]:
        """The values before scaling."""
        return HostArray(self.words, self.element).values(np.float32)

    def values(self) -> Reals:
        """The values after scaling."""
        values = dequantize(self.scaled_array()) if self.is_scaled else self.elements()
        wide = values.astype(np.float64)
        return self.rounding.round(wide) if self.rounding else wide

    def operand(self) -> Any:
        """The factor as `matmul` takes it."""
        return self.scaled_array() if isinstance(self.element, Format) else self.elements()

    def scaled_array(self) -> ScaledArray:
        """The elements, which must be of a format, with their scales."""
        block = self.block[0], self.block[1] if self.scale.shape[2] > 1 else -1
        return ScaledArray(self.words, self.scale, Scheme(self.element, block))


def promotion_span(a: Factor, b: Factor) -> int:
    """The longest stretch of K over which no scale changes, or 0 if none ever does."""
    return math.gcd(*(each.block[1] for each in (a, b) if each.stored.words.shape[2] > 1))


def factor_of(name: str, x: Any) -> Factor:
    """The operand `"a"` or `"b"`, which has at least one axis."""
    tensor_scale, packed_axis = 1.0, None
    if isinstance(x, ScaledArray):
        (words, element), (scale, kind), whole = parts_to_host(x)
        block = geometry.block_shape(x.scheme, x.shape)
        tensor_scale = whole.values(np.float32).item() if whole else 1.0
        if x.scheme.packed and (axis := geometry.packed_axis(x.scheme)) >= -2:
            packed_axis = 2 if words.ndim == 1 or (axis == -1) == (name == "a") else 1
    else:
        words, element = to_host(x)
        if element == "uint8":
            raise TypeError(f"{name} holds uint8, which looks like codes: wrap it in a ScaledArray")
        block = geometry.block_shape(Scheme(), words.shape)
        scale, kind = to_host(np.ones((1,) * words.ndim, np.float32))
    shape = words.shape
    if len(shape) == 1:
        words, scale, block = words[None], scale[None], (1, *block)
    elif name == "b":
        words, scale, block = words.mT, scale.mT, (*block[:-2], block[-1], block[-2])
    for axis, size in enumerate(shape[:-2]):
        scale = scale.take(np.arange(size) // block[axis], axis)
    matrices = math.prod(shape[:-2])
    # Lines are gathered many times over, which is slow across strides.
    words = np.ascontiguousarray(words).reshape(matrices, *words.shape[-2:])
    scale = scale.reshape(matrices, *scale.shape[-2:])
    return Factor(
        words, element, HostArray(scale, kind), (block[-2], block[-1]), tensor_scale, packed_axis
    )
