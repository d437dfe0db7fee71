"""One side of a product, in the one layout that the audit works on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.testing._host import HostArray, parts_to_host, to_host
from fp8kit.testing._matmul.precision import Precision, Reals

Indices: TypeAlias = npt.NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Factor:
    """Matrices of lines that run along K: the rows of `a`, or the columns of `b`.

    Attributes:
        words: The elements' bits, of shape (matrices, lines, K).
        element: The type that they are read as.
        scale: One for each block of each matrix. An operand without scales has ones.
        block: The lines and the length of K that share a scale.
        rounding: A type that the values are rounded to once they are scaled.
    """

    words: npt.NDArray[Any]
    element: Element
    scale: npt.NDArray[np.float32]
    block: tuple[int, int]
    rounding: Precision | None = None

    @property
    def length(self) -> int:
        """K, the length of the axis that is summed over."""
        return int(self.words.shape[2])

    @property
    def is_scaled(self) -> bool:
        """Whether the scales change anything."""
        return bool((self.scale != 1).any())

    def take(self, matrices: Indices, lines: Indices) -> Factor:
        """A factor of only these lines of these matrices."""
        return Factor(
            self.words[np.ix_(matrices, lines)],
            self.element,
            self.scale[np.ix_(matrices, lines // self.block[0])],
            (1, self.block[1]),
            self.rounding,
        )

    def head(self, length: int) -> Factor:
        """The factor with K cut to `length`."""
        blocks = -(-length // self.block[1])
        return replace(self, words=self.words[..., :length], scale=self.scale[..., :blocks])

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
    return math.gcd(*(each.block[1] for each in (a, b) if each.scale.shape[2] > 1))


def factor_of(name: str, x: Any) -> Factor:
    """The operand `"a"` or `"b"`, which has at least one axis."""
    if isinstance(x, ScaledArray):
        (words, element), scales = parts_to_host(x)
        block, scale = geometry.block_shape(x.scheme, x.shape), scales.values(np.float32)
    else:
        words, element = to_host(x)
        if element == "uint8":
            raise TypeError(f"{name} holds uint8, which looks like codes: wrap it in a ScaledArray")
        block = geometry.block_shape(Scheme(), words.shape)
        scale = np.ones((1,) * words.ndim, np.float32)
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
    return Factor(words, element, scale, (block[-2], block[-1]))
