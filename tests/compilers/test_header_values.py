"""The C++ types' conversions: on the host, in a SYCL kernel, and as nvcc builds them."""

import math
import subprocess

import numpy as np
import pytest

import fp8kit as fp8

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.header import FLOATS, FORMATS, INTEGERS, SYCL_TYPES, Header, build
from support.needs import shared

SLOW = [pytest.param(compiler, marks=pytest.mark.slow) for compiler in ("clang++", "icpx", "nvcc")]
SLOW.append(pytest.param("nvcc on a GPU", marks=[pytest.mark.slow, pytest.mark.gpu]))
SEED, OFFSET = 0xFEDCBA9876543210, 2**40 + 3


@pytest.fixture(scope="module", params=["g++", *SLOW])
def header(request, tmp_path_factory):
    program, environment = build(request.param, tmp_path_factory.mktemp("header"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], env=environment, **pipes) as process:
        yield Header(process)
    assert process.returncode == 0


def hard_floats(format, type):
    if np.dtype(type).itemsize > 2:
        x = inputs.edges(format, type)
        with np.errstate(over="ignore"):
            return np.append(
                x, inputs.spread_out(np.random.default_rng(0), 500, format).astype(type)
            )
    with np.errstate(over="ignore"):
        near = oracle.breakpoints(format).astype(type).view(np.uint16)
    bits = np.concatenate([near - 1, near, near + 1, np.arange(0, 2**15, 61, np.uint16)])
    return inputs.accepted(np.append(bits, bits ^ 0x8000).view(type), format)


def hard_integers(format, type):
    """Values and midpoints with their neighbours, which float64 cannot tell apart past 2^53."""
    if type is np.bool:
        return np.array([False, True])
    info = np.iinfo(type)
    near = {int(at) + step for at in oracle.breakpoints(format)[:-1] for step in (-1, 0, 1)}
    near |= {-value for value in near} | {info.min, info.max}
    return np.array(sorted(value for value in near if info.min <= value <= info.max), type)


def integer_types(format):
    return INTEGERS if format in SYCL_TYPES else INTEGERS[:1]


def default_rounding(format):
    return "nearest_even" if format.zero else "toward_positive"


def test_floats_give_the_references_bytes_in_every_mode(header):
    stream = oracle.random_bits(SEED, OFFSET, (6000,))
    for format in FORMATS:
        for type in FLOATS:
            x = hard_floats(format, type)
            expected = oracle.encoder(x, format)
            place = {"seed": SEED, "offset": OFFSET + np.arange(len(x))}
            for mode in oracle.MODES:
                codes = header.get(np.uint8, "encode", format, x, type, *mode, **place)
                assert_same_bytes(codes, expected(*mode, stream[: len(x)]), x, f"{format} {mode}")


def test_every_16_bit_float(header):
    for format in SYCL_TYPES:
        for x in map(inputs.all_16_bit, ("float16", "bfloat16")):
            expected = oracle.encode(x, format, default_rounding(format), "saturate")
            assert_same_bytes(header.get(np.uint8, "construct", format, x), expected, x)


def test_integers_are_rounded_once(header):
    for format in FORMATS:
        for type in integer_types(format):
            x = hard_integers(format, type)
            place = {"seed": SEED, "offset": OFFSET + np.arange(len(x))}
            for rounding, overflow in oracle.MODES:
                options = {"seed": SEED, "offset": OFFSET} if rounding == "stochastic" else {}
                expected = fp8.encode(x, format, rounding=rounding, overflow=overflow, **options)
                codes = header.get(np.uint8, "encode", format, x, type, rounding, overflow, **place)
                assert_same_bytes(codes, expected, x, f"{format} {type} {rounding} {overflow}")


@pytest.mark.parametrize("verb", ["construct", "assign"])
def test_the_defaults_are_sycls(header, verb):
    for format in FORMATS:
        floats = [hard_floats(format, type) for type in FLOATS]
        for x in (*floats, *(hard_integers(format, type) for type in integer_types(format))):
            expected = fp8.encode(x, format, rounding=default_rounding(format), overflow="saturate")
            assert_same_bytes(header.get(np.uint8, verb, format, x), expected, x, str(format))


def test_nan_gives_code_0_in_a_format_without_one(header):
    x = np.float32([np.nan, -np.nan])
    assert header.get(np.uint8, "construct", fp8.Format.of("e2m1fn"), x).tolist() == [0, 0]


def test_equal_to_intels_header_wherever_the_extension_specifies_the_result(header):
    data = np.load(shared("vendor-casts.npz"))
    x, keys = data["x"], [key for key in data.files if key.startswith("sycl")]
    assert len(keys) == 4
    for key in keys:
        _, name, *mode = key.split()
        format, expected = fp8.Format.of(name), data[key].copy()
        if name == "e5m2":
            expected[np.isnan(x)] -= 1  # another of its NaNs
        if name == "e8m0fnu":
            expected[x < 0] = 0  # Intel's drops the sign
        assert_same_bytes(header.get(np.uint8, "encode", format, x, None, *mode), expected, x, key)
        if mode[0] == default_rounding(format):
            assert_same_bytes(header.get(np.uint8, "construct", format, x), expected, x, key)


def test_to_floats_exactly_or_to_nearest_even(header):
    codes = np.arange(256)
    for format in FORMATS:
        for type in FLOATS:
            with np.errstate(over="ignore"):
                expected = format.values[codes % len(format.values)].astype(type)
            actual = header.get(type, "decode", format, codes, type)
            assert_same_bytes(actual, expected, codes, f"{format} {type}")


def test_to_integers_by_truncating_then_clamping(header):
    for format in FORMATS:
        values = format.values.tolist()
        for type in integer_types(format):
            if type is np.bool:
                expected = [value != 0 for value in values]
            else:
                low, high = np.iinfo(type).min, np.iinfo(type).max
                expected = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in values]
            actual = header.get(type, "decode", format, np.arange(len(values)), type)
            assert actual.tolist() == expected, (format, type)


@pytest.mark.parametrize("form", range(3), ids=["two numbers", "C array", "array class"])
def test_a_pair_is_two_elements_of_an_array(header, form):
    for format in SYCL_TYPES:
        for type in FLOATS[:3]:
            x = hard_floats(format, type)
            x = np.random.default_rng(1).permutation(x)[: len(x) // 2 * 2].reshape(-1, 2)
            fields = {"form": form, "seed": SEED, "offset": OFFSET + 2 * np.arange(len(x))}
            for rounding, overflow in (("toward_zero", "nonfinite"), ("stochastic", "propagate")):
                options = {"seed": SEED, "offset": OFFSET} if rounding == "stochastic" else {}
                expected = fp8.encode(x, format, rounding=rounding, overflow=overflow, **options)
                question = ("encode_pair", format, x, type, rounding, overflow)
                codes = header.get(np.uint16, *question, **fields).view(np.uint8).reshape(-1, 2)
                assert_same_bytes(codes, expected, x, f"{format} {type} {rounding}")


def test_a_pair_converts_to_an_array(header):
    codes = np.random.default_rng(2).permutation(256).astype(np.uint8)
    for format in SYCL_TYPES:
        for type in FLOATS[:3]:
            both = f"u{2 * np.dtype(type).itemsize}"
            actual = header.get(both, "decode_pair", format, codes.reshape(-1, 2), type).view(type)
            assert_same_bytes(actual, fp8.decode(codes, format, dtype=type), codes, str(format))


@pytest.mark.parametrize(("verb", "width"), [("encode", 1), ("encode_pair", 2)])
def test_the_seed_advances_through_the_documented_stream(header, verb, width):
    format, seeds = fp8.Format.of("e5m2"), np.uint64([0, 1, 2**32 - 1])
    x, ups = np.full((len(seeds), width), 1.0625, np.float32), []
    for _ in range(200):
        answers = header.ask(verb, format, x, None, "advancing", seed=seeds)
        codes = answers["words"][:, 0].copy().view(np.uint8).reshape(-1, 8)[:, :width]
        for row, seed in zip(codes, seeds.tolist(), strict=True):
            random = oracle.random_bits(seed, 0, (width,))
            assert_same_bytes(row, oracle.encode(x[0], format, "stochastic", "nonfinite", random))
        assert answers["seed"].tolist() == ((seeds + 0x9E3779B9) % 2**32).tolist()
        seeds = answers["seed"]
        ups.append(format.values[codes] == 1.25)
    assert np.mean(ups) == pytest.approx(0.25, abs=0.06)


def test_numeric_limits_agree_with_format(header):
    for format in FORMATS:
        limits = header.get(np.int64, "limits", format, np.arange(20))
        least, digits = format.smallest_subnormal, format.mantissa_bits + 1
        wanted = [format.smallest_normal, least, format.eps, 0.5 if format.zero else 1]
        finite = format.values[np.isfinite(format.values)]
        values = [format.max, finite.min(), *np.clip(wanted, least, format.max)]
        values += [math.inf if format.infinity else format.values[0]]
        values += [math.nan if format.nan else 0]
        np.testing.assert_array_equal(format.values[limits[:8]], values, str(format))
        assert limits[8:].tolist() == [
            format.signed,
            format.infinity,
            format.nan is not None,
            least < format.smallest_normal,
            1 if format.zero else 2,  # round_to_nearest, round_toward_infinity
            digits,
            math.floor((digits - 1) * math.log10(2)),
            math.ceil(digits * math.log10(2) + 1),
            math.frexp(format.smallest_normal)[1],
            math.frexp(format.max)[1],
            math.ceil(math.log10(format.smallest_normal)),
            math.floor(math.log10(format.max)),
        ], format
