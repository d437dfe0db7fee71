"""Formats of more than 8 bits, against the reference and against peers."""

import dataclasses
import functools
import itertools
from fractions import Fraction

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import fp8kit as fp8
from fp8kit import Format
from fp8kit._backends import choose
from fp8kit._spec import reference
from fp8kit.compilers._vectors import vectors

from support import inputs, oracle, wide
from support.compare import assert_same_bytes

every_format = pytest.mark.parametrize("format", wide.FORMATS, ids=str)
MODES = [*oracle.MODES, ("nearest_even", "infinity"), ("toward_positive", "infinity")]


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(choose, "forced", "portable")


def cases_of(x, format, modes=MODES):
    random = inputs.random_for(x)
    return [(x, oracle.options(*m, random), wide.encode(x, format, *m, random)) for m in modes]


@functools.cache
def hard_cases(format):
    return [
        case for t in (np.float32, np.float64) for case in cases_of(wide.hard(format, t), format)
    ]


def check(cases, format):
    for x, mode, codes in cases:
        note = f"{x.dtype} {mode['rounding']} {mode['overflow']}"
        assert_same_bytes(fp8.encode(x, format, **mode), codes, x, note)
        if x.itemsize > 2:
            values = fp8.decode(codes, format, dtype=x.dtype)
            assert_same_bytes(fp8.round(x, format, **mode), values, x, note)


def check_decoding(format):
    codes = wide.some_codes(format) if format.bits > 16 else np.arange(format._magnitudes)
    codes = np.append(codes, codes | format._sign_code).astype(format._code_type)
    values = wide.decode(codes, format)
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        with np.errstate(over="ignore"):
            expected = values.astype(np.float32).astype(dtype)
        assert_same_bytes(fp8.decode(codes, format, dtype=dtype), expected, codes, str(dtype))


@every_format
def test_the_oracle_gives_the_references_codes(format):
    x = np.random.default_rng(0).choice(wide.hard(format, np.float64), 60)
    x = np.append(x, [0, -0.0, np.inf, -np.inf, 5e-324, -1e300, format.max * (1 + 2**-30)])
    x = np.append(x, format.smallest_subnormal * np.array([0.5, -0.5, 0.75, -0.25]))
    for _, mode, codes in cases_of(x, format):
        random = mode.get("random_bits", np.zeros(x.shape, int)).tolist()
        rule = format, mode["rounding"], mode["overflow"]
        expected = [reference.encode(v, *rule, r) for v, r in zip(x.tolist(), random, strict=True)]
        assert codes.tolist() == expected, mode


@every_format
def test_hard_inputs_and_decoding(format, isa):
    check(hard_cases(format), format)
    check_decoding(format)


@every_format
def test_the_portable_back_end(format, portable):
    check(hard_cases(format), format)
    check_decoding(format)


@functools.cache
def every_16_bit_input(format):
    sources = [inputs.accepted(inputs.all_16_bit(name), format) for name in ("float16", "bfloat16")]
    turn = wide.FORMATS.index(format)
    modes = [mode for at, mode in enumerate(oracle.MODES) if (at + at // 3 + turn) % 3 == 0]
    return [case for x in sources for case in cases_of(x, format, modes)]


@every_format
def test_every_16_bit_input_in_every_rounding(format, isa):
    check(every_16_bit_input(format), format)


@settings(max_examples=12)
@given(format=wide.formats())
def test_random_formats(format):
    for backend in None, "portable":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(choose, "forced", backend)
            check(hard_cases(format)[::2], format)
            check_decoding(format)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integers_round_once(dtype, backend, monkeypatch):
    monkeypatch.setattr(choose, "forced", backend)
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    ties = np.array([(2**24 + 1 << info.bits - 26) + step for step in (-1, 0, 1)], dtype)
    x = np.append(rng.integers(info.min, info.max, 100, dtype), ties)
    format, numbers = Format.of("float32"), list(map(Fraction, x.tolist()))
    # These bits just reach the larger neighbour, or just miss it.
    size = [abs(n) for n in x.tolist()]
    dropped = [(n << 40 >> n.bit_length()) % 65536 for n in size]
    random = np.uint16([(65536 - bits - at % 2) % 65536 for at, bits in enumerate(dropped)])
    for rounding in oracle.ROUNDINGS:
        pairs = zip(numbers, random.tolist(), strict=True)
        expected = [reference.encode(n, format, rounding, "nonfinite", r) for n, r in pairs]
        actual = fp8.encode(x, format, **oracle.options(rounding, "nonfinite", random))
        assert actual.tolist() == expected, rounding


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_casts_equal_numpys(name):
    dtype = Format.of(name).dtype
    assert dtype == np.dtype(getattr(ml_dtypes, name, name))
    assert Format.of(dtype) == Format.of(name)
    # ml_dtypes rounds float64 twice.
    x = wide.hard(Format.of(name), np.float32 if name == "bfloat16" else np.float64)
    x = x[~np.isnan(x)]
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    for to in name, dtype, Format.of(name), name:  # the last takes the way for small arrays
        assert fp8.cast(x, to).dtype == dtype
        assert_same_bytes(fp8.cast(x, to), expected, x)
    assert_same_bytes(fp8.decode(expected, name, dtype="float64"), expected.astype(float))


GFLOAT = {
    "float16": gfloat.formats.format_info_binary16,
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "float32": gfloat.formats.format_info_binary32,
} | {
    f"Binary{bits}p{p}{sign.name[0].lower()}{domain.name[0].lower()}": (
        gfloat.formats.format_info_p3109(bits, p, sign, domain)
    )
    for bits, p in [(3, 2), (4, 2), (6, 3), (9, 2), (12, 7), (16, 11), (24, 20)]
    for sign, domain in itertools.product(gfloat.Signedness, gfloat.Domain)
}


@pytest.mark.parametrize("name", GFLOAT)
def test_equal_to_gfloat(name):
    format, theirs = Format.of(name), GFLOAT[name]
    codes = wide.some_codes(format, 50)
    codes = np.append(codes, codes | format._sign_code)
    values = fp8.decode(codes, name, dtype="float64")
    np.testing.assert_array_equal(
        values, [gfloat.decode_float(theirs, c).fval for c in codes.tolist()]
    )
    # gfloat adds the random bits in float64, which is exact only for inputs as short as float32's.
    x = wide.hard(format, np.float32).astype(np.float64)
    x = x[np.isfinite(x) & ((x > 0) | format.signed)]
    random = inputs.random_for(x)
    for (rounding, mode), saturate in itertools.product(oracle.IN_GFLOAT.items(), (False, True)):
        expected = gfloat.round_ndarray(
            theirs, x, gfloat.RoundMode[mode], saturate, random.astype(int), 16
        )
        options = oracle.options(rounding, "saturate" if saturate else "nonfinite", random)
        np.testing.assert_array_equal(fp8.round(x, name, **options), expected, rounding)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize(
    ("dtype", "name", "largest"),
    [
        ("float16", "bfloat16", 65280),
        ("bfloat16", "float16", 65280),
        ("float16", "tf32", 65504),
        ("bfloat16", "float32", 2.0**128 - 2.0**120),
        ("float8_e5m2", "float16", 57344),
        ("float8_e5m2", "binary10p6se", 224),
    ],
)
def test_round_overflows_at_what_the_dtype_holds_too(dtype, name, largest, backend, monkeypatch):
    monkeypatch.setattr(choose, "forced", backend)
    own, format = Format.of(dtype), Format.of(name)
    x = np.arange(2**own.bits, dtype=own._code_type).view(own.dtype)
    for overflow in "nonfinite", "saturate":
        codes = wide.encode(
            x, format, "toward_positive", overflow, None, reference.encode(largest, format)
        )
        actual = fp8.round(x, name, rounding="toward_positive", overflow=overflow)
        assert actual.dtype == x.dtype
        np.testing.assert_array_equal(oracle.widen(actual), wide.decode(codes, format))


def test_the_random_stream_in_any_layout_and_on_threads(isa, monkeypatch):
    monkeypatch.setattr("fp8kit._backends.native.runtime.threads", 3)
    whole = np.random.default_rng(0).standard_normal((601, 500)).astype(np.float32)
    whole[::50, 77] = np.inf  # where a run leaves its shortcut
    # A byte format shows the stream, which other tests hold to the reference.
    for x, name in (whole, "bfloat16"), (whole.T, "tf32"), (whole.astype(">f8")[::-1], "e5m6"):
        format, options = Format.of(name), {"rounding": "stochastic", "seed": 7, "offset": 3}
        codes, values = fp8.encode(x, format, **options), fp8.round(x, format, **options)
        assert_same_bytes(values, fp8.decode(codes, format, dtype=values.dtype))
        for start in 0, 4090, x.size - 20:
            part, random = x.ravel()[start : start + 20], oracle.random_bits(7, 3 + start, (20,))
            expected = wide.encode(part, format, "stochastic", random=random)
            assert_same_bytes(codes.ravel()[start : start + 20], expected)


def test_stochastic_bfloat16_keeps_updates_that_nearest_loses():
    nearest = stochastic = np.ones(4096, ml_dtypes.bfloat16)
    for step in range(100):
        nearest = fp8.cast(nearest.astype("f4") + 1e-3, "bfloat16")
        stochastic = fp8.cast(
            stochastic.astype("f4") + 1e-3, "bfloat16", rounding="stochastic", seed=step
        )
    assert (nearest == 1).all()
    assert stochastic.astype(float).mean() == pytest.approx(1.1, abs=2e-3)


def test_rounding_to_odd_first_makes_a_second_rounding_harmless():
    x = inputs.edges(Format.of("e4m3fn"), np.float64)
    twice = fp8.cast(fp8.cast(x, "float16", rounding="to_odd"), "e4m3fn")
    assert_same_bytes(twice, fp8.cast(x, "e4m3fn"), x)
    assert (fp8.encode(fp8.cast(x, "float16"), "e4m3fn") != fp8.encode(x, "e4m3fn")).any()


def test_a_name_never_stands_for_another_format():
    assert repr(Format.of("e5m6")) == "Format.of('e5m6')"
    assert Format(5, 10, name="e5m6").name == "float16"
    flushed = dataclasses.replace(Format.of("float16"), subnormals=False)
    assert flushed.name == "float16_e5m10b15_no_subnormals"


@pytest.mark.parametrize("at", [0, 31, 99])
def test_values_that_a_format_lacks_are_found_anywhere(at, isa):
    x = np.zeros(100, np.float32)
    x[at] = np.nan
    for verb in fp8.encode, fp8.round:
        with pytest.raises(ValueError, match=r"holds NaN, and float17.* has none"):
            verb(x, Format(1, 15, nan=None))
    for name, bad in ("e5m6", np.uint16(1 << 12)), ("tf32", np.uint32(1 << 31)):
        with pytest.raises(ValueError, match="bits, and the array holds higher ones"):
            fp8.decode(np.where(np.isnan(x), bad, 0), name)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp8.cast([1.0], "tf32"), "tf32 has no dtype.*use round"),
        (lambda: Format.of("e5m6").dtype, "has no dtype"),
        (lambda: Format.of("float32").values, "too many values"),
        (lambda: Format.of("tf32").name_in("mlir"), "at most 8 bits"),
        (lambda: fp8.Scheme("bfloat16"), "a scheme takes formats of at most 8 bits"),
        (lambda: fp8.Scheme.of("tile", format="e5m6"), "at most 8 bits"),
        (lambda: vectors("float16"), "at most 8 bits"),
        (lambda: fp8.compilers.spirv.glsl("float32", "tf32"), "at most 8 bits"),
        (lambda: fp8.compilers.spirv.glsl("float32", Format(8, 7)), "at most 8 bits"),
        (lambda: fp8.testing.audit_cast(np.float16, "float16"), "at most 8 bits"),
        (lambda: fp8.decode([65536], "float16"), r"codes lie in 0\.\.65535"),
        (lambda: Format.of("binary16p3se"), "cannot take binary16p3se.*exact in float32"),
        (lambda: Format.of("binary4p4se"), "no P3109 format"),
        (lambda: Format(5, 24), "23 mantissa bits"),
        (lambda: fp8.quantize([1.0], "bfloat16"), "a scheme takes formats of at most 8 bits"),
        (lambda: Format.of("bf16"), "did you mean 'bfloat16'"),
        (lambda: Format.of("e4m4"), r"use Format\(4, 4\)"),
    ],
)
def test_refusals_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
