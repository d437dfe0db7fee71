"""The product under audit, cut into tiles so that memory stays bounded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries import adopt
from fp8kit._ops.host import HostArray, to_host
from fp8kit._ops.matmul import product_shape
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import Shape
from fp8kit.testing._matmul.factor import Factor, Indices, factor_of
from fp8kit.testing._matmul.precision import FLOAT32, PRECISIONS, Precision, Reals

# The most elements in a tile's outputs, and in each of its factors.
_TILE_OUTPUTS = 1 << 20
_TILE_ELEMENTS = 1 << 22


class Region(NamedTuple):
    """Every combination of these matrices, rows and columns of the output."""

    matrices: Indices
    rows: Indices
    columns: Indices


@dataclass(frozen=True, eq=False)
class Product:
    """Two factors, and the output that the kernel under audit gave for them.

    Attributes:
        sources: For each matrix of the output, which matrix of `a` and of `b` it comes from.
        actual: Of shape (matrices, rows, columns).
        precision: The type that the kernel is taken to have rounded its output to.
        shape: The output's shape as it was given.
    """

    a: Factor
    b: Factor
    sources: tuple[Indices, Indices]
    actual: HostArray
    precision: Precision
    shape: Shape

    def tile(self, region: Region) -> OutputTile:
        """A region's outputs, with the rows of `a` and columns of `b` that they come from."""
        return OutputTile(
            self.a.take(self.sources[0][region.matrices], region.rows),
            self.b.take(self.sources[1][region.matrices], region.columns),
            self.outputs(region),
            self.precision,
        )

    def outputs(self, region: Region) -> Reals:
        """The kernel's results in a region."""
        return HostArray(self.actual.words[np.ix_(*region)], self.actual.element).values(np.float64)

    def regions(self) -> Iterator[Region]:
        """Regions that cover the output once."""
        sizes, length = self.actual.words.shape, max(1, self.a.length)
        side = max(1, min(math.isqrt(_TILE_OUTPUTS), _TILE_ELEMENTS // length))
        rows, columns = (max(1, min(side, size)) for size in sizes[1:])
        fitting = _TILE_OUTPUTS // (rows * columns), _TILE_ELEMENTS // (max(rows, columns) * length)
        cuts = [
            [np.arange(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, (max(1, min(fitting)), rows, columns), strict=True)
        ]
        return itertools.starmap(Region, itertools.product(*cuts))


@dataclass(frozen=True, eq=False)
class OutputTile:
    """A region of the output, with its exact value and the errors that float32 can make in it."""

    a: Factor
    b: Factor
    actual: Reals
    precision: Precision

    @cached_property
    def exact(self) -> Reals:
        """`A @ B`. Its own error is 2^-29 of the bound, and it cannot overflow."""
        a, b = self._values
        return a @ b.mT

    @cached_property
    def magnitude(self) -> Reals:
        """`|A| @ |B|`, over the finite elements."""
        a, b = map(_finite_sizes, self._values)
        return a @ b.mT

    @cached_property
    def sum_size(self) -> Reals:
        """How large partial sums get if the order of K is unrelated to the products' signs."""
        a, b = (_finite_sizes(values) ** 2 for values in self._values)
        walk: Reals = np.abs(self.exact) + 4 * np.sqrt(a @ b.mT)
        return np.fmin(self.magnitude, walk)

    def bound(self) -> Reals:
        """The error that no float32 summation exceeds, in any order."""
        length = self.a.length
        return (length + 8) * FLOAT32.roundoff * self.magnitude + length * FLOAT32.smallest_normal

    def typical(self, additions: int) -> Reals:
        """The error of so many float32 additions, if their roundings are independent: 6 sigma."""
        roundings = min(additions, 2 * math.sqrt(additions)) + 8
        return roundings * FLOAT32.roundoff * self.sum_size + additions * FLOAT32.smallest_normal

    def distance(self, predicted: Reals) -> Reals:
        """How far a prediction is from any number that rounds to the output.

        A predicted NaN or Inf is matched by itself, and is infinitely far from all else.
        """
        low, high = self._preimage
        distance = np.maximum(np.maximum(low - predicted, predicted - high), 0)
        distance[np.isnan(distance) | ~np.isfinite(predicted)] = np.inf
        distance[(predicted == self.actual) | (np.isnan(predicted) & np.isnan(self.actual))] = 0
        return distance

    @cached_property
    def error(self) -> Reals:
        """The `distance` of the exact product, or 0 where a float32 sum may have overflowed."""
        error = self.distance(self.exact)
        return np.where(self.overflowed, 0, error)

    @cached_property
    def overflowed(self) -> npt.NDArray[np.bool_]:
        """Outputs that are NaN or Inf where the bound promises nothing."""
        possible = self.magnitude + self.bound() >= FLOAT32.overflow
        # An overflow can turn Inf into NaN, but not NaN into Inf, nor one Inf into the other.
        reachable = np.isnan(self.actual) | (np.isinf(self.actual) & np.isfinite(self.exact))
        return possible & reachable

    @cached_property
    def _values(self) -> tuple[Reals, Reals]:
        return self.a.values(), self.b.values()

    @cached_property
    def _preimage(self) -> tuple[Reals, Reals]:
        return self.precision.preimage(self.actual)


def _finite_sizes(values: Reals) -> Reals:
    sizes = np.abs(values)
    if not np.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    return sizes


def product_of(a: Any, b: Any, actual: Any) -> Product:
    """Check the arguments of an audit, and bring them to the host."""
    a, b = (x if isinstance(x, ScaledArray) else adopt(x).array for x in (a, b))
    a_shape, b_shape = tuple(a.shape), tuple(b.shape)
    shape, batch = product_shape(a_shape, b_shape), np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    left, right = factor_of("a", a), factor_of("b", b)

    words, element = (None, "ScaledArray") if isinstance(actual, ScaledArray) else to_host(actual)
    if words is None or not isinstance(element, str) or element not in PRECISIONS:
        raise TypeError(f"actual must be an array of {', '.join(PRECISIONS)}; got {element}")
    if words.shape != shape:
        raise ValueError(f"the product has shape {shape}, and actual has {words.shape}")

    def sources(own: Shape) -> Indices:
        return np.broadcast_to(np.arange(math.prod(own)).reshape(own), batch).ravel()

    words = words.reshape(math.prod(batch), left.words.shape[1], right.words.shape[1])
    origins = sources(a_shape[:-2]), sources(b_shape[:-2])
    return Product(left, right, origins, HostArray(words, element), PRECISIONS[element], shape)
