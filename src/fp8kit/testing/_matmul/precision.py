"""The float types that a kernel accumulates in and writes, as grids of float64 values."""

from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from fp8kit._spec.elements import FLOATS

Reals: TypeAlias = npt.NDArray[np.float64]


class Precision(NamedTuple):
    """An IEEE binary type. `bits` counts the implicit one."""

    name: str
    bits: int
    max_exponent: int

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal value to nearest."""
        return 2.0**-self.bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def overflow(self) -> float:
        """The smallest magnitude that rounds to Inf."""
        return (2 - self.roundoff) * 2.0**self.max_exponent

    def round(self, x: Reals) -> Reals:
        """To nearest even, in one rounding."""
        spacing = self._spacing(np.abs(x))
        rounded = np.rint(x / spacing) * spacing
        return np.where(np.abs(x) >= self.overflow, x * np.inf, rounded)

    def holds(self, x: Reals) -> bool:
        """Whether rounding would change nothing."""
        return np.array_equal(self.round(x), x, equal_nan=True)

    def preimage(self, x: Reals) -> tuple[Reals, Reals]:
        """The least and the greatest number that round to each of these values of the type."""
        size = np.abs(x)
        outer = size + self._spacing(size) / 2
        # Just below a power of two, the values lie twice as close together.
        inner = size - self._spacing(size * (1 - self.roundoff)) / 2
        inner = np.where(np.isinf(size), self.overflow, inner)
        return np.where(x < 0, -outer, inner), np.where(x < 0, -inner, outer)

    def _spacing(self, size: Reals) -> Reals:
        exponent = np.frexp(np.maximum(size, self.smallest_normal))[1]
        return np.asarray(np.ldexp(1.0, exponent - self.bits))


PRECISIONS = {
    name: Precision(name, kind.mantissa_bits + 1, kind.bias)
    for name, kind in sorted(FLOATS.items())
}
BFLOAT16, FLOAT16, FLOAT32 = (PRECISIONS[name] for name in ("bfloat16", "float16", "float32"))
