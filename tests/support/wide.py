"""Formats of more than 8 bits: hard inputs, and the reference's answers for whole arrays.

`oracle.py` asks the reference about every gap between two values, and these formats have too many.
So the answers are worked out in float64, where each step is exact, and a test holds them to the
reference's.
"""

import functools

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from fp8kit import Format

from support import inputs, oracle

USUAL = [*map(Format.of, ("float16", "bfloat16", "tf32", "float32", "e5m6"))]
FORMATS = [
    *USUAL,
    Format.of("binary16p8se"),  # its top exponent field is 255, and its lowest is below float32's
    Format.of("binary12p7uf"),
    Format.of("binary9p1sf"),
    Format(8, 7, subnormals=False),
    Format(4, 9, nan="negative_zero", infinity=True, subnormals=False),
    Format(1, 15, nan=None),  # fixed point
    Format(8, 22, bias=128, signed=False),
    Format(3, 23, bias=-100, nan="all_ones"),
]


@st.composite
def formats(draw):
    signed, exponent_bits = draw(st.booleans()), draw(st.integers(1, 8))
    nan = draw(st.sampled_from(["ieee", "all_ones", *["negative_zero", None] * signed]))
    options = {
        "bias": draw(st.none() | st.integers(-128, 150)),
        "infinity": nan == "ieee" or (nan is not None and draw(st.booleans())),
        "subnormals": draw(st.booleans()),
    }
    mantissa_bits = draw(st.integers(9 - signed - exponent_bits, 23))
    try:
        return Format(exponent_bits, mantissa_bits, signed=signed, nan=nan, **options)
    except ValueError:
        return assume(False)


def some_codes(format, count=300):
    """Magnitudes at both ends of each binade, around the max, and at random."""
    firsts = np.arange(2**format.exponent_bits) << format.mantissa_bits
    firsts = np.append(firsts, [format._max_code + 1, *(1 << np.arange(format.mantissa_bits))])
    chosen = np.random.default_rng(0).integers(format._magnitudes, size=count)
    return np.unique(np.append(firsts[:, None] + [-2, -1, 0, 1], chosen) % format._magnitudes)


@functools.cache
def hard(format, dtype):
    """Values, ties and points between, each with its neighbours: first those that are in range."""
    codes = some_codes(format).tolist()
    low, high = (np.array([format._magnitude(code + step) for code in codes]) for step in (0, 1))
    shares = [0, 0.5, np.random.default_rng(0).random(len(codes))]
    info, tiny = np.finfo(dtype), format.smallest_subnormal * 2.0 ** -np.arange(40)
    with np.errstate(over="ignore", under="ignore"):
        x = [*(low + share * (high - low) for share in shares), tiny, [info.max, np.inf, np.nan]]
        x = np.concatenate(x).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    # In this order, whole vectors take each of the kernels' shortcuts.
    x = np.sort(x)
    return inputs.accepted(np.stack([x, -x], 1).ravel(), format)


def encode(x, format, rounding="nearest_even", overflow="nonfinite", random=None, max_code=None):
    x, top = oracle.widen(x), format._max_code if max_code is None else max_code
    negative, size = np.signbit(x), np.minimum(np.nan_to_num(np.abs(x)), 2.0**200)
    lowest, fraction_bits = format._min_exponent, format.mantissa_bits
    exponent = np.frexp(np.maximum(size, 2.0**lowest))[1].astype(np.int64) - 1
    gap = np.where(size < 2.0**lowest, 0 if format.subnormals else fraction_bits, 0)
    position, steps = np.modf(np.ldexp(size, fraction_bits - exponent - gap))
    position[(size > 0) & (size < 1e-200)] = 1e-100  # where that product can underflow
    below = steps.astype(np.int64) + (exponent - lowest << fraction_bits)
    inward = {"toward_zero": True, "toward_positive": negative, "toward_negative": ~negative}
    inward = np.broadcast_to(inward.get(rounding, False), x.shape)
    if rounding == "stochastic":
        up = np.floor(position * 65536) + random >= 65536
    elif rounding.startswith("nearest"):
        up = (position > 0.5) | (position == 0.5) & ((below % 2 == 1) | (rounding[8:] == "away"))
    else:
        up = (position > 0) & (below % 2 == 0 if rounding == "to_odd" else ~inward)
    code = below + up << gap

    marks = overflow in ("nonfinite", "infinity")
    mark = format._max_code + 1 if format.infinity else format._nan_code
    if not format.infinity and (overflow == "infinity" or not format.nan):
        mark = top
    stays = inward | (rounding == "to_odd" and format._max_code % 2 == 1) | (not marks)
    result = np.where(code > top, np.where(stays, top, mark), code)
    result[np.isinf(x)] = top if overflow == "saturate" else mark
    result[np.isnan(x)] = format._nan_code
    if format.signed:
        result[negative & ((result > 0) | (format.nan != "negative_zero"))] |= format._sign_code
    else:
        result[x < 0] = np.where(marks & (np.isinf(x) | (code > 0) & ~inward), format._nan_code, 0)[
            x < 0
        ]
    return result.astype(format._code_type)


def decode(codes, format):
    """The codes' values in float64."""
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([format._value(code) for code in distinct.tolist()])[places]
