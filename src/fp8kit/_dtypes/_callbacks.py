"""What the module `_numpy` leaves to Python. Values pass through float64, which holds them all."""

import math
import numbers
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._dtypes import _loops, _quantiles
from fp8kit._dtypes._scalar import Scalar

_FAR = 2.0**200  # beyond every format, on either side
_tables: dict[tuple[np.ufunc, type], bytes | None] = {}


def table(ufunc: np.ufunc, scalar_type: type[Scalar]) -> bytes | None:
    """Loops read it in place, so it is kept for good, even if two threads both make one."""
    if (key := (ufunc, scalar_type)) not in _tables:
        _tables.setdefault(key, _loops.table(ufunc, scalar_type._format))
    return _tables[key]


def as_float(item: Any) -> float:
    """A float64 that rounds to every format as the item itself would."""
    if _quantiles.ARE_WRONG:
        _quantiles.refuse()
    if item is None:
        return math.nan
    if isinstance(item, np.ndarray | np.generic) and item.ndim == 0:
        return float(_rounded_to_odd(np.reshape(item, 1))[0])
    if isinstance(item, bytes | str):
        if not 0 < abs(number := float(item)) < math.inf:
            return number
        item = Decimal((item.decode() if isinstance(item, bytes) else item).strip())
    if isinstance(item, Decimal) and item.is_finite() and item:
        item = Fraction(min(max(item.copy_abs(), Decimal(1 / _FAR)), Decimal(_FAR)).copy_sign(item))
    if not isinstance(item, numbers.Rational) or not item:
        return float(item)
    size = min(max(abs(Fraction(item)), Fraction(1 / _FAR)), Fraction(_FAR))
    nearest = float(size)
    if nearest != size and not np.float64(nearest).view(np.int64) & 1:
        nearest = math.nextafter(nearest, math.inf if size > nearest else 0)
    return -nearest if item < 0 else nearest


def _rounded_to_odd(x: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    """An inexact value takes its odd neighbour, which is on no format's midpoint."""
    if x.dtype.kind in "SUO":
        return np.array([as_float(item) for item in x.tolist()])
    if x.dtype.kind == "c":
        x = x.astype(x.real.dtype)
    if x.dtype.kind in "iu" and x.itemsize == 8:
        sticky = (x >> 11 | (x & 0x7FF != 0)) << 11
        x = np.where(np.abs(x.astype(np.float64)) < 2**53, x, sticky)
    if x.dtype != np.longdouble:
        return x.astype(np.float64)
    with np.errstate(all="ignore"):
        nearest = x.astype(np.float64)
        other = np.nextafter(nearest, np.where(x > nearest, np.inf, -np.inf))
    return np.where((x != nearest) & (nearest.view(np.int64) & 1 == 0), other, nearest)


def cast(source: npt.NDArray[Any], target: npt.NDArray[Any]) -> None:
    """To or from a type that the kernels do not take."""
    if not issubclass(source.dtype.type, Scalar):
        target[...] = _rounded_to_odd(source)
        return
    values = source.astype(np.float32)
    # pandas makes this check only for NumPy's own floats.
    if target.dtype.kind in "iu" and not np.isfinite(values).all():
        raise ValueError(f"the array holds NaN or Inf, and {target.dtype} has neither")
    target[...] = values


def to_text(source: npt.NDArray[Any], target: npt.NDArray[Any]) -> None:
    """Exact values: whoever reads a shorter decimal as a wider type would get another number."""
    target[...] = source.astype(np.float64)


def compute(ufunc: np.ufunc, arrays: tuple[npt.NDArray[Any], ...]) -> None:
    """A ufunc that has no table."""
    inputs = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays[: ufunc.nin])
    results = ufunc(*inputs)
    for target, result in zip(
        arrays[ufunc.nin :], results if ufunc.nout > 1 else [results], strict=True
    ):
        target[...] = result
