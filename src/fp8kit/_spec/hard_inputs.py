"""The inputs on which conversions to a format go wrong."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._spec.format import Format


def ladder(format: Format) -> npt.NDArray[np.float64]:
    """Zero, each finite magnitude, and the next two as if the exponent went on."""
    return np.unique([0.0, *map(format._magnitude, range(format._max_code + 3))])


def hard_inputs(format: Format, source: str) -> npt.NDArray[Any]:
    """Distinct values of a wide float type, by magnitude, each followed by its negative.

    They are the format's values and the ties between them, with their neighbours in the source
    type; the quarters of each gap; values and ties that are off by one low bit, which each gap
    puts in another place; powers of two; and the source type's own edges. Signalling and quiet
    NaNs come last, unless the format has no NaN.
    """
    import ml_dtypes

    dtype = np.dtype(getattr(ml_dtypes, source, source))
    word = np.dtype(f"u{dtype.itemsize}")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]

    def bits(*values: npt.ArrayLike) -> npt.NDArray[Any]:
        with np.errstate(over="ignore", under="ignore"):
            return np.concatenate(values, dtype=np.float64).astype(dtype).view(word)

    steps = ladder(format)
    low, gap = steps[:-1], np.diff(steps)
    tie = low + gap / 2
    places = max(info.nmant - format.mantissa_bits - 2, 1)
    low_bit = np.ldexp(gap, -3 - np.arange(gap.size) % places)
    # A shift by the distance between exponents may wrap, so take each one near float32's range.
    powers = np.ldexp(1.0, [*range(-160, 140), *range(-1024, 1024, 64)])

    edges = bits(steps, tie, [float(info.smallest_normal), np.inf])
    inside = bits(tie - gap / 4, tie + gap / 4, low + low_bit, tie - low_bit, tie + low_bit, powers)
    magnitudes = np.unique(np.concatenate([edges, edges[edges > 0] - 1, edges + 1, inside]))

    infinity, sign = int(bits([np.inf])[0]), 1 << info.bits - 1
    magnitudes = magnitudes[magnitudes <= infinity]
    if format.nan:
        nans = np.array([infinity + 1, infinity + (1 << info.nmant - 1), sign - 1], word)
        magnitudes = np.concatenate([magnitudes, nans])
    return np.stack([magnitudes, magnitudes | sign], axis=1).ravel().view(dtype)
