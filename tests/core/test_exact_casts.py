"""Equal bytes to the reference, on every instruction set."""

import functools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit._spec import reference

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.inputs import random_for
from support.oracle import options

pytestmark = pytest.mark.usefixtures("isa")
every_format = pytest.mark.parametrize("format", inputs.FORMATS, ids=str)


def cases_of(x, format):
    random, codes = random_for(x), oracle.encoder(x, format)
    return [(x, options(*mode, random), codes(*mode, random)) for mode in oracle.MODES]


def finite_first(x):
    """A run leaves the fastest loop at its first Inf or NaN, so those come last, after padding."""
    finite = np.isfinite(oracle.widen(x))
    return np.concatenate([x[finite], np.zeros(64, x.dtype), x[~finite]])


def check(cases, format):
    for x, mode, expected in cases:
        note = f"{x.dtype} {mode['rounding']} {mode['overflow']}"
        assert_same_bytes(fp8.encode(x, format, **mode), expected, x, note)


@functools.cache
def exhaustive_cases(format):
    sources = [inputs.accepted(inputs.all_16_bit(name), format) for name in ("float16", "bfloat16")]
    sources += [inputs.edges(format, dtype) for dtype in (np.float32, np.float64)]
    return [case for x in sources for case in cases_of(finite_first(x), format)]


@every_format
def test_all_16_bit_inputs_and_every_edge(format):
    check(exhaustive_cases(format), format)


@settings(max_examples=40)
@given(format=inputs.formats())
def test_random_formats(format):
    between = inputs.spread_out(np.random.default_rng(0), 500, format).clip(-3e38, 3e38)
    for dtype in (np.float32, np.float64):
        x = np.append(inputs.edges(format, dtype), dtype(between))
        check(cases_of(finite_first(x), format), format)
    codes = np.arange(2**format.bits, dtype=np.uint8)
    assert_same_bytes(fp8.decode(codes, format, dtype="float64"), format.values)


@pytest.mark.parametrize("source", inputs.WITH_DTYPE, ids=str)
def test_from_another_format(source):
    x = np.arange(2**source.bits, dtype=np.uint8).view(source.dtype)
    for format in inputs.WITH_DTYPE:
        check(cases_of(inputs.accepted(x, format), format), format)


@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_round_once(dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ties = [
        sign * (tie << shift) for sign in (1, -1) for tie in (16, 17, 19) for shift in range(60)
    ]
    numbers = [n for tie in ties for n in (tie - 1, tie, tie + 1) if low <= n <= high]
    numbers = [*numbers, 0, low, high]
    x = np.array(numbers, dtype)
    random = random_for(x)
    for format in (fp8.Format.of("e4m3fn"), fp8.Format(4, 3, bias=-50), fp8.Format.of("e8m0fnu")):
        for rounding in [*oracle.DETERMINISTIC, "stochastic"]:
            pairs = zip(map(Fraction, numbers), random.tolist(), strict=True)
            expected = [reference.encode(n, format, rounding, "nonfinite", r) for n, r in pairs]
            actual = fp8.encode(x, format, **options(rounding, "nonfinite", random))
            assert_same_bytes(actual, np.uint8(expected), x, f"{format} {rounding}")


@every_format
def test_decoding(format):
    # Repeats fill whole vectors with one code, so that each takes the shortcut if it can.
    every = np.arange(2**format.bits, dtype=np.uint8)
    codes = np.concatenate([every, every.repeat(128)])
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        with np.errstate(over="ignore"):
            expected = format.values[codes].astype(np.float32).astype(dtype)
        assert_same_bytes(fp8.decode(codes, format, dtype=dtype), expected, codes, str(dtype))


@pytest.mark.parametrize("format", inputs.WITH_DTYPE + inputs.UNUSUAL, ids=str)
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_round_keeps_the_dtype_and_overflows_at_what_both_hold(format, name):
    x = inputs.accepted(inputs.all_16_bit(name), format)[::7]
    with np.errstate(over="ignore"):
        narrowed = format.values.astype(np.float32).astype(x.dtype)
    finite = slice(format._max_code + 1)
    shared = np.flatnonzero(narrowed[finite].astype(float) == format.values[finite])
    random, codes = random_for(x), oracle.encoder(x, format)
    for mode in oracle.MODES:
        actual = fp8.round(x, format, **options(*mode, random))
        assert actual.dtype == x.dtype
        assert_same_bytes(actual, narrowed[codes(*mode, random, int(shared[-1]))], x, mode)


@pytest.mark.parametrize(
    ("seed", "offset"), [(0, 0), (7, 5), (2**64 - 1, 2**35 - 13), (0x123456789ABCDEF, 2**64 - 9)]
)
def test_the_random_stream(seed, offset):
    x = np.random.default_rng(0).standard_normal((3, 1500)).astype(np.float32)
    expected = oracle.encode(
        x, fp8.Format.of("e5m2"), "stochastic", random=bits(seed, offset, x.shape)
    )
    assert_same_bytes(
        fp8.encode(x, "e5m2", rounding="stochastic", seed=seed, offset=offset), expected
    )


bits = functools.cache(oracle.random_bits)


@settings(max_examples=120)
@given(
    x=inputs.arrays(),
    format=st.sampled_from(fp8.formats()),
    mode=st.sampled_from(oracle.MODES),
)
def test_any_shape_and_layout(x, format, mode):
    random = np.asarray(random_for(x.T).T)
    expected = oracle.encode(x, format, *mode, random)
    actual = fp8.encode(x, format, **options(*mode, random))
    assert actual.flags.c_contiguous
    assert_same_bytes(actual, expected, x)
    assert_same_bytes(fp8.decode(actual.T, format, dtype="float64"), format.values[expected.T])


def test_large_layouts_on_several_threads(monkeypatch):
    monkeypatch.setattr("fp8kit._backends.native.runtime.threads", 3)
    whole = np.random.default_rng(0).standard_normal((6, 300, 500)).astype(np.float32)
    format = fp8.Format.of("e4m3fn")
    flat = whole.reshape(-1, 3)
    for x in (whole, whole.T, whole.mT, whole[:, ::-1, 7:], flat[:, :2], flat.T):
        assert_same_bytes(fp8.encode(x, format), x.astype(format.dtype))
        stochastic = functools.partial(fp8.encode, format=format, rounding="stochastic", seed=3)
        pieces = np.array_split(x.ravel(), 9)  # each too small for a second thread
        starts = np.cumsum([0, *map(len, pieces)])
        expected = [stochastic(piece, offset=at) for piece, at in zip(pieces, starts, strict=False)]
        assert_same_bytes(stochastic(x).ravel(), np.concatenate(expected))


@pytest.mark.parametrize("at", [0, 31, 64, 99])
def test_values_that_a_format_lacks_are_found_anywhere(at):
    x = np.zeros(100, np.float32)
    x[at] = np.nan
    with pytest.raises(ValueError, match="holds NaN, and float4_e2m1fn has none"):
        fp8.encode(x, "e2m1fn")
    codes = np.zeros(100, np.uint8)
    codes[at] = 16
    with pytest.raises(ValueError, match="float4_e2m1fn have 4 bits"):
        fp8.decode(codes, "e2m1fn")
    with pytest.raises(ValueError, match="float4_e2m1fn have 4 bits"):
        fp8.encode(codes.view(ml_dtypes.float4_e2m1fn), "e5m2")
