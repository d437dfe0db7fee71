"""Which ufuncs keep a format's dtype, and the tables of their results.

Any other ufunc, and any mix of types, finds a loop of float32 or wider by NumPy's own rules.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
from numpy._core import umath

from fp8kit._dtypes import _numpy
from fp8kit._spec.format import Format

Floats = npt.NDArray[np.float64]

_DIVIDED, _OVERFLOWED, _INVALID = 1 << 8, 2 << 8, 8 << 8  # as in `dtype.hpp`

# float16 is the model: each of its loops gets a twin, except where sums or logic are better wide.
# `minimummaximum`, behind `np.minmax` and `np.histogram`, can reduce only with a loop of NumPy's.
_WIDE = np.logical_and, np.logical_or, np.logical_xor, getattr(umath, "minimummaximum", None)
_UFUNCS = {
    each for each in vars(umath).values() if isinstance(each, np.ufunc) and not each.signature
}
_SIGNATURES = {
    ufunc: [types.replace("->", "") for types in ufunc.types if types.startswith("e")]
    for ufunc in _UFUNCS.difference(_WIDE)
}
_SIGNATURES[np.ldexp] = ["eie", "ele", "eqe"]  # which two are int32 and int64 differs by system
_ACCUMULATING = np.add, np.subtract, np.multiply, np.divide, np.hypot, np.logaddexp, np.logaddexp2
# NumPy's own rules would miss our loop for `x * mask`, and for `np.add(x, y, dtype=x.dtype)`.
_PARTNERS = [type(np.dtype(code)) for code in "?efd"]
# These change the sign bit alone, so a NaN keeps its payload.
_SIGN_ONLY = np.negative, np.positive, np.absolute, np.fabs, np.copysign, np.conjugate
_REORDERABLE = np.maximum, np.minimum, np.fmax, np.fmin


def register(dtype: np.dtype[Any]) -> None:
    """Add a dtype's loops. Reductions that accumulate are sent to float32."""
    for ufunc, signatures in _SIGNATURES.items():
        found = {tuple(type(dtype if c == "e" else np.dtype(c)) for c in s) for s in signatures}
        for types in found:
            _numpy.add_loop(ufunc, types, ufunc.identity is not None or ufunc in _REORDERABLE)
    for ufunc in _ACCUMULATING:
        _numpy.add_promoter(ufunc, (None, type(dtype), None))
        for partner in _PARTNERS:
            _numpy.add_promoter(ufunc, (type(dtype), partner, None))


def byte_values(format: Format) -> Floats:
    """The value of each byte. As in the kernels, bits above the format's are ignored."""
    return np.tile(format.values, 256 >> format.bits)


def table(ufunc: np.ufunc, format: Format) -> bytes | None:
    """An entry for each code or pair of codes, if the ufunc has such inputs and one output.

    A float64 result of + - * / or sqrt has so many bits to spare that rounding it again is exact.
    """
    if ufunc.nout > 1 or ufunc.nin > 2 or ufunc is np.ldexp:
        return None
    values = byte_values(format)
    inputs = np.broadcast_arrays(values[:, None], values) if ufunc.nin == 2 else [values]
    with np.errstate(all="ignore"):
        results = _STEPS[ufunc](format, *inputs) if ufunc in _STEPS else ufunc(*inputs)
    if results.dtype == bool:
        return bytes(results.astype(np.uint16))
    invalid = np.isnan(results) & ~np.isnan(inputs).any(axis=0)
    infinite = np.isinf(results) & np.isfinite(inputs[:1] if ufunc in _STEPS else inputs).all(
        axis=0
    )
    at_pole = np.isin(inputs, (-1, 0, 1)).any(axis=0) & (ufunc not in _STEPS)
    results[invalid] = np.nan  # whose sign would depend on the CPU
    entries = np.frombuffer(_numpy.entries(format.dtype, results.tobytes()), np.uint16)
    entries = entries.reshape(results.shape) | invalid * _INVALID
    if ufunc in _SIGN_ONLY and format.signed and format.nan != "negative_zero":
        sign, codes = 1 << format.bits - 1, np.arange(256).reshape(-1, *[1] * (ufunc.nin - 1))
        entries = np.where(np.isnan(inputs[0]), entries & sign | codes & sign - 1, entries)
    flagged = entries & 0xFF | np.where(at_pole, _DIVIDED, _OVERFLOWED)
    return bytes(np.where(infinite, flagged, entries).astype(np.uint16))


def _next_after(format: Format, x: Floats, toward: Floats) -> Floats:
    ladder = np.unique([-np.inf, *format.values[np.isfinite(format.values)], np.inf])
    place = np.searchsorted(ladder, x) + (toward > x) - (toward < x)
    moved = ladder[place.clip(0, len(ladder) - 1)]
    moved = np.where(moved == 0, np.copysign(0, x), moved)
    return np.where(np.isnan(x) | np.isnan(toward), np.nan, np.where(x == toward, x, moved))


def _spacing(format: Format, x: Floats) -> Floats:
    away = np.where(x < 0, -np.inf, np.inf)
    return _next_after(format, x, away) - x


# These depend on the format's own steps.
_STEPS: dict[np.ufunc, Any] = {np.nextafter: _next_after, np.spacing: _spacing}
