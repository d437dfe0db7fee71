"""Casts and arithmetic of our dtypes round once, as the reference does."""

import math
import operator
import warnings
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._spec import reference

from support import inputs, oracle
from support.compare import assert_same_bytes

OURS = [format for format in inputs.FORMATS if format not in inputs.WITH_DTYPE]
MINE = fp8.Format(4, 3, bias=9)
WIDE_RANGE = fp8.Format(4, 3, bias=-50)


def every(format):
    return np.arange(2**format.bits, dtype=np.uint8).view(format.dtype)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("format", OURS, ids=str)
def test_floats_and_other_formats(format):
    assert fp8.cast([1], format).dtype == format.dtype
    assert fp8.Format.of(format.dtype) == format
    sources = [inputs.edges(format, dtype) for dtype in (np.float32, np.float64)]
    sources += map(inputs.all_16_bit, ("float16", "bfloat16"))
    sources += (every(other) for other in inputs.FORMATS if other != format)
    for x in sources:
        x = inputs.accepted(x, format)
        expected = oracle.encode(x, format)
        assert_same_bytes(x.astype(format.dtype), expected, note=str(x.dtype))
        assert_same_bytes(x[::-3].astype(format.dtype), expected[::-3])
    assert_same_bytes(
        np.array(sources[1].tolist(), format.dtype), oracle.encode(sources[1], format)
    )
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.longdouble, complex, bool):
        actual, expected = (x.astype(dtype) for x in (every(format), format.values))
        np.testing.assert_array_equal(actual.astype(complex), expected.astype(complex))
    for target in inputs.WITH_DTYPE:
        x = inputs.accepted(every(format), target)
        assert_same_bytes(x.astype(target.dtype), oracle.encode(x, target))


@pytest.mark.parametrize("code", [*"?bBhHiIlLqQ", ml_dtypes.int4])
def test_integers(code):
    ties = np.uint64([17, 19])[:, None] << np.arange(60, dtype=np.uint64)
    x = np.concatenate([ties - 1, ties, ties + 1, ~ties, ~ties + 1], axis=None).astype(code)
    for format in (MINE, WIDE_RANGE):
        expected = np.uint8([reference.encode(Fraction(n), format) for n in x.tolist()])
        assert_same_bytes(x.astype(format.dtype), expected)
        assert_same_bytes(np.array(x.tolist(), format.dtype), expected)
    values = [0, 0.875, 1.75, 7]
    assert_same_bytes(np.array(values, MINE.dtype).astype(code), np.float32(values).astype(code))


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (Fraction(17, 16) + Fraction(1, 10**40), 1.125),
        (Fraction(17, 16), 1),
        ("1.06250000000000000000000000000000000001", 1.125),
        (b" -1.1874999999999999999999999999999999999 ", -1.125),
        (Decimal("1.0625000000000000000000000000000000001"), 1.125),
        (np.nextafter(np.longdouble(1.0625), 2), 1.125),
        ("1e-999999999", 0),
        (10**400, math.inf),
        ("-inf", -math.inf),
        (True, 1),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_items_round_once(item, expected):
    assert MINE.dtype.type(item).item() == expected
    assert np.array([item], MINE.dtype).tolist() == np.array([item]).astype(MINE.dtype).tolist()


def exact_code(operation, a, b, format):
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return reference.encode(float(operation(np.float64(a), np.float64(b))), format)
    return reference.encode(operation(Fraction(a), Fraction(b)), format)


QUICK = [MINE, fp8.Format.of("binary8p1se")]


@pytest.mark.parametrize(
    "format",
    [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in (MINE, *OURS) if f.nan],
    ids=str,
)
@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_every_pair_in_exact_arithmetic(operation, format):
    values, x = format.values.tolist(), every(format)
    expected = np.uint8([[exact_code(operation, a, b, format) for b in values] for a in values])
    actual = operation(x[:, None], x)
    assert actual.dtype == format.dtype
    is_nan = np.isnan(format.values[expected])
    assert (np.isnan(actual) == is_nan).all()
    assert_same_bytes(actual[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("format", OURS, ids=str)
def test_square_roots(format):
    x = every(format)[np.isfinite(format.values) & (format.values > 0)]
    # No root lies within 2^-300 of a midpoint that it is not on.
    roots = (Fraction(math.isqrt(int(Fraction(v) * 2**600)), 2**300) for v in x.tolist())
    assert_same_bytes(np.sqrt(x), np.uint8([reference.encode(root, format) for root in roots]))


@pytest.mark.parametrize("format", OURS, ids=str)
def test_the_shortest_text_that_reads_back(format):
    is_spare_zero = (format.values == 0) & (np.arange(2**format.bits) % format._magnitudes > 0)
    for scalar in every(format)[np.isfinite(format.values) & ~is_spare_zero]:
        with np.errstate(over="raise"):
            assert format.dtype.type(repr(scalar)).tobytes() == scalar.tobytes()
        if (digits := len(Decimal(repr(scalar)).normalize().as_tuple().digits)) > 1:
            shorter = float(f"{scalar:.{digits - 2}e}")
            assert abs(shorter) > format.max or format.dtype.type(shorter) != scalar


def test_formats_without_nan_or_sign_say_what_is_lost():
    small, unsigned = fp8.Format(2, 2, nan=None).dtype, fp8.Format.of("binary8p4ue").dtype
    zeros = np.zeros(40_000, small)
    for call in (
        lambda: small.type("nan"),
        lambda: zeros / zeros,
        lambda: np.float32([np.nan]).astype(small),
    ):
        with pytest.raises(ValueError, match="has none"):
            call()
    with np.errstate(all="warn"):
        with pytest.warns(RuntimeWarning, match="overflow"):
            assert np.float32([7.5]).astype(small) == 7
        with pytest.warns(RuntimeWarning, match="invalid"):
            assert np.isnan(unsigned.type(1) - unsigned.type(2))
        with warnings.catch_warnings(action="error"):
            assert np.float32([7.4]).astype(small) == 7
