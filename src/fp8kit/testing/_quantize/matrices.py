"""The matrices that the function under audit is given, and how they divide into blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.casts import round
from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.hard_inputs import ladder
from fp8kit._spec.scheme import Scheme, Shape, scale_type

Floats = npt.NDArray[np.float64]

TOP_SCALE = 448  # e4m3fn's max, which the largest block of a tensor gets as its scale
_LEAST_ORDINARY = 48  # blocks, so that the scale rules can be told apart


def usual_shape(scheme: Scheme) -> Shape:
    """Whole tiles for any kernel, and scales in several swizzled tiles that are not square."""
    height, width = geometry.block_at_rank(scheme, 2)
    rows = 128 if height == -1 else 256 if height == 1 else math.lcm(2 * height, 128)
    columns = 256 if width in (1, -1) else math.lcm((8 if width <= 32 else 4) * width, 128)
    return rows, columns


@dataclass(frozen=True)
class Matrices:
    """Makes inputs of one shape and float type, as float64 values that the type holds."""

    scheme: Scheme
    shape: Shape
    source: str

    @cached_property
    def block(self) -> Shape:
        return geometry.block_shape(self.scheme, self.shape)

    @cached_property
    def grid(self) -> Shape:
        return geometry.scale_shape(self.scheme, self.shape)

    @cached_property
    def count(self) -> int:
        """Of the blocks in a matrix. They are numbered in C order."""
        return math.prod(self.grid)

    @cached_property
    def owner(self) -> npt.NDArray[np.intp]:
        """The number of each element's block."""
        rows, columns = (
            np.arange(n) // size for n, size in zip(self.shape, self.block, strict=True)
        )
        return rows[:, None] * self.grid[1] + columns

    @cached_property
    def usual_amax(self) -> float:
        """A tensor with this largest magnitude has a tensor scale that is a power of two, not 1."""
        largest = self.scheme.format.max * TOP_SCALE
        if scale_type(self.scheme).is_narrow and not self.scheme.tensor_scale:
            return largest
        half, exponent = math.frexp(largest)
        return math.ldexp(half, 8 if exponent == 9 else 9)

    def per_block(self, reduction: np.ufunc, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """A matrix reduced over each block."""
        for axis, size in enumerate(self.block):
            values = reduction.reduceat(values, np.arange(0, self.shape[axis], size), axis)
        return values.ravel()

    def place_of_largest(self, values: Floats) -> npt.NDArray[np.intp]:
        """For each block, the flat index of an element at which a matrix is largest."""
        is_largest = values == self.per_block(np.maximum, values)[self.owner]
        places = np.arange(values.size).reshape(self.shape)
        return self.per_block(np.maximum, np.where(is_largest, places, 0))

    def in_source_type(self, x: Floats) -> npt.NDArray[Any]:
        return x.astype(NUMPY.dtype(self.source))

    def with_amaxes(self, amaxes: Floats, seed: int = 0) -> Floats:
        """A matrix whose blocks have these largest magnitudes.

        Under a scale that maps the amax to the format's max, half of the elements are the format's
        values or the ties between them, and the others lie anywhere.
        """
        random, format = np.random.default_rng(seed), self.scheme.format
        steps = ladder(format)[:-2]
        hard = random.choice(np.append(steps, steps[:-1] + np.diff(steps) / 2), self.shape)
        anywhere = random.random(self.shape) * format.max
        elements = np.where(random.random(self.shape) < 0.5, hard, anywhere)
        elements.flat[self.place_of_largest(random.random(self.shape))] = format.max
        if format.signed:
            elements *= random.choice([-1, 1], self.shape)
        x = elements * (amaxes / format.max)[self.owner]
        return np.asarray(round(x, self.source if self.source != "float64" else "float32"))

    def holding(self, amaxes: Floats, seed: int = 0) -> Iterator[Floats]:
        """As many matrices as it takes to give each amax a block.

        Under a tensor scale, the last block of each has the usual amax, and sets that scale.
        """
        anchors = int(self.scheme.tensor_scale and self.count > 1)
        room = self.count - anchors
        for start in range(0, len(amaxes), room):
            part = np.append(
                np.resize(amaxes[start : start + room], room), [self.usual_amax] * anchors
            )
            yield self.with_amaxes(part, seed + start)

    def ordinary(self) -> Iterator[Floats]:
        """Matrices whose blocks span 12 binades, with every kind of significand for an amax."""
        random, count = np.random.default_rng(1), max(_LEAST_ORDINARY, self.count - 1)
        scales = 2.0 ** random.uniform(-4, math.log2(TOP_SCALE), count)
        # Ties are exact under a power of two, and the rules part ways just above one.
        scales[::3] = 2.0 ** np.floor(np.log2(scales[::3]))
        scales[1::12] = 2.0 ** np.floor(np.log2(scales[1::12])) * (1 + 2.0**-5)
        matrices = list(self.holding(scales * self.usual_amax / TOP_SCALE))
        yield from matrices
        if self.scheme.tensor_scale:  # and one whose tensor scale is no power of two
            amaxes = np.resize(np.append(TOP_SCALE, scales), self.count)
            yield self.with_amaxes(0.77 * amaxes * self.usual_amax / TOP_SCALE, 1)

    def with_outliers(self) -> Iterator[Floats]:
        """Matrices with one large element of either sign, at their start, middle or end."""
        size = math.prod(self.shape)
        for place, sign in itertools.product((0, size * 5 // 8 + 3, size - 1), (1, -1)):
            x = self.with_amaxes(np.full(self.count, self.usual_amax / 8))
            x.flat[min(place, size - 1)] = sign * self.usual_amax
            yield x

    def extremes(self, are_huge: bool, most: int) -> Floats:
        """At most so many amaxes, from the usual one to an end of the source type's range."""
        kind = FLOATS[self.source if self.source != "float64" else "float32"]
        end = kind.max if are_huge else kind.smallest_subnormal
        powers = np.linspace(math.log2(self.usual_amax), math.log2(end), most + 1)[1:-1]
        return np.append(np.unique(2.0 ** np.floor(powers)), end)
