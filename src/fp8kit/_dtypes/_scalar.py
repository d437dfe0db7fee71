"""The scalar types. Each format has two classes, because libraries ask two questions.

`dtype.type` is an `np.inexact`, so NumPy looks for NaN in its arrays. It is not an `np.floating`,
since pandas would then hand its arrays to code that is compiled for NumPy's own floats alone.
The scalars belong to a subclass that is one, or `pandas.isna` would not see that they are NaN.
"""

import decimal
import functools
import math
from typing import Any, ClassVar

import numpy as np

from fp8kit._dtypes import _numpy, _quantiles
from fp8kit._spec import reference
from fp8kit._spec.format import Format


class Scalar(_numpy.Storage):
    """The base of each format's scalar type."""

    __slots__ = ()
    _format: ClassVar[Format]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "_instance_type"):
            raise TypeError("the scalar type of a format cannot be subclassed")

    def __new__(cls, value: Any = 0) -> Any:
        array = np.array(value, cls._format.dtype)
        return array if array.ndim else array[()]

    def __float__(self) -> float:
        return self.item()

    def __eq__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, str | bytes) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, str | bytes) else super().__ne__(other)

    def __hash__(self) -> int:
        return object.__hash__(self) if math.isnan(value := self.item()) else hash(value)

    if _quantiles.ARE_WRONG:

        def __ge__(self, other: Any) -> Any:
            _quantiles.refuse()
            return super().__ge__(other)  # type: ignore[misc]

    def __repr__(self) -> str:
        value = self.item()
        return _shortest(value, self._format) if value and math.isfinite(value) else repr(value)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else type(self)(round(self.item(), digits))

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        """NumPy's own would scale by a power of ten inside the format."""
        return np.positive(self.__round__(decimals), out=out)

    def as_integer_ratio(self) -> tuple[int, int]:
        return self.item().as_integer_ratio()

    def is_integer(self) -> bool:
        return self.item().is_integer()


def scalar_type(format: Format) -> type:
    """A new class to be a format's `dtype.type`."""
    public = _numpy.scalar_type(f"{__package__}.{format.name}", Scalar)
    public._format = format
    # The second name lets a pickle find the subclass.
    names = {"__module__": __package__, "__qualname__": f"{format.name}._instance_type"}
    public._instance_type = type(format.name, (public, np.floating), {"__slots__": (), **names})
    return public  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def _shortest(value: float, format: Format) -> str:
    """Of the shortest decimals that read back without overflowing, the nearest."""
    code, exact = reference.encode(value, format), decimal.Decimal(value)
    # Beside a power of two, the nearer decimal of a length may fail where the farther one fits.
    ways = decimal.ROUND_HALF_EVEN, decimal.ROUND_UP, decimal.ROUND_DOWN
    numbers = (float(decimal.Context(n, way).plus(exact)) for n in range(1, 9) for way in ways)
    fitting = (
        x
        for x in numbers
        if abs(x) < format._overflows_from and reference.encode(x, format) == code
    )
    return repr(next(fitting))
