"""The C++ types' conversions and blocks: on the host, in a SYCL kernel, and as nvcc builds them."""

import math
import subprocess

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._spec.cast import ROUNDINGS

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.header import (
    FLOATS,
    FORMATS,
    INTEGERS,
    MX_BLOCKS,
    NVFP4_BLOCK,
    ROWS,
    SYCL_TYPES,
    Header,
    blocks,
    build,
)
from support.needs import shared

BUILDS = ["clang++", "icpx", "nvcc", "nvcc with stand-ins"]
BUILDS += [f"{compiler} with fast-math" for compiler in ("g++", "clang++", "icpx")]
SLOW = [pytest.param(compiler, marks=pytest.mark.slow) for compiler in BUILDS]
SLOW.append(pytest.param("nvcc on a GPU", marks=[pytest.mark.slow, pytest.mark.gpu]))
SEED, OFFSET = 0xFEDCBA9876543210, 2**40 + 3


@pytest.fixture(scope="module", params=[pytest.param("g++", marks=pytest.mark.heavy), *SLOW])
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


@pytest.mark.heavy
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


def test_to_floats_exactly_or_to_nearest_even(header, request):
    codes = np.arange(256)
    for format in FORMATS:
        for type in FLOATS:
            with np.errstate(over="ignore"):
                expected = format.values[codes % len(format.values)].astype(type)
            actual = header.get(type, "decode", format, codes, type)
            if "fast-math" in request.node.name:  # it lets a compiler drop the sign of a zero
                actual[actual == 0], expected[expected == 0] = 0, 0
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


@pytest.mark.parametrize("name", ROWS)
def test_any_number_of_elements_is_a_row_of_an_array(header, name):
    format, size, packed = fp8.Format.of(ROWS[name][0]), *ROWS[name][1:]
    stream = oracle.random_bits(SEED, OFFSET, (3000,))
    for type in FLOATS[:3] if size == 2 else [np.float32]:
        x = np.random.default_rng(3).permutation(hard_floats(format, type))
        x = x[: len(x) // size * size]
        expected, stream_of_x = oracle.encoder(x, format), stream[: len(x)]
        place = {"seed": SEED, "offset": OFFSET + np.arange(0, len(x), size)}
        for mode in oracle.MODES:
            codes = expected(*mode, stream_of_x).reshape(-1, size)
            codes = codes[:, ::2] | codes[:, 1::2] << 4 if packed else codes
            actual = header.ask_rows("encode_row", name, x.reshape(-1, size), type, *mode, **place)
            assert_same_bytes(actual[:, : codes.shape[1]], codes, note=f"{type} {mode}")

        stored = np.random.default_rng(4).integers(0, 256, (2000, size >> packed), np.uint8)
        codes = np.stack([stored, stored >> 4], -1).reshape(-1, size) if packed else stored
        actual = header.ask_rows("decode_row", name, stored, type).view(type)[:, :size]
        assert_same_bytes(actual, format.values[codes % np.intp(len(format.values))].astype(type))


def test_nan_among_other_elements_gives_code_0_in_a_format_without_one(header):
    x = np.float32([[np.nan, 1, -np.nan], [1, -np.nan, -1], [1, -1, np.nan]])
    codes = header.ask_rows("encode_row", "fp6_e2m3_x<3>", x)[:, :3]
    assert codes.tolist() == [[0, 8, 0], [8, 0, 40], [8, 40, 0]]
    assert header.ask_rows("encode_row", "fp4_e2m1_x2", x[:, :2])[:, 0].tolist() == [32, 2, 162]


def assert_quantizes_as_python(header, name, x, scheme, rounding="nearest_even", **given):
    options = {"seed": SEED, "offset": OFFSET} if rounding == "stochastic" else {}
    expected = blocks.stored(fp8.quantize(x, scheme, rounding=rounding, **options, **given))
    fields = {"seed": SEED, "offset": OFFSET + np.arange(0, x.size, x.shape[1]), **given}
    floor = scheme.scale_rule == "floor"
    actual = header.ask_rows("quantize", name, x, None, rounding, form=floor, **fields)
    assert_same_bytes(actual[:, : expected.shape[1]], expected, note=f"{rounding} {given}")


@pytest.mark.parametrize("rule", ["ceil", "floor"])
@pytest.mark.parametrize("name", MX_BLOCKS)
def test_an_mx_block_has_pythons_bytes(header, name, rule):
    scheme = blocks.mx_scheme(MX_BLOCKS[name], rule)
    x = blocks.hard(scheme, 2.0 ** np.arange(-152, 129))
    for rounding in ROUNDINGS if scheme.packed else ["nearest_even"]:
        assert_quantizes_as_python(header, name, x, scheme, rounding)


def test_an_nvfp4_block_has_pythons_bytes(header):
    scheme = fp8.Scheme.of("nvfp4")
    for whole in blocks.TENSOR_SCALES:
        x = blocks.hard(scheme, oracle.breakpoints(fp8.Format.of("e4m3fn"))[:-1] * float(whole))
        if whole < 2**-143:  # the next test has the zeros whose divisor is zero too
            x[x == 0] = 2**-149
        assert_quantizes_as_python(header, NVFP4_BLOCK, x, scheme, tensor_scale=whole)
        for rounding in ROUNDINGS[1:]:
            assert_quantizes_as_python(
                header, NVFP4_BLOCK, x[::7], scheme, rounding, tensor_scale=whole
            )
        for type in FLOATS[:2]:
            with np.errstate(all="ignore"):
                narrow = x[::3].astype(type)
            assert_quantizes_as_python(header, NVFP4_BLOCK, narrow, scheme, tensor_scale=whole)


def test_zeros_stay_zeros_where_an_nvfp4_blocks_scale_vanishes(header):
    x = np.float32([[2**-149, -(2**-149), 0, -0.0] * 4])
    stored = header.ask_rows("quantize", NVFP4_BLOCK, x, tensor_scale=2**-149)[0, :9]
    assert stored.tolist() == [0xF7, 0x80] * 4 + [int(fp8.encode(1 / 6, "e4m3fn"))]


def test_a_tensor_scale_that_python_refuses_gives_a_nan_block(header):
    wholes = np.float32([0, -0.0, -1, -1e-45, np.inf, -np.inf, np.nan])
    for value in (0, 1):
        x = np.full((len(wholes), 16), value, np.float32)
        stored = header.ask_rows("quantize", NVFP4_BLOCK, x, tensor_scale=wholes)[:, :9]
        assert stored.tolist() == [[0] * 8 + [0x7F]] * len(wholes)


def test_the_tensor_scale_is_pythons(header):
    random = np.random.default_rng(5).integers(0, 0x7F800000, 500, np.uint32).view(np.float32)
    amax = np.concatenate([random, -random[:9], blocks.TENSOR_SCALES, np.float32([0])])
    expected = [fp8.quantize(np.full(16, each), "nvfp4").tensor_scale for each in amax]
    amax = np.append(amax, np.float32([np.inf, np.nan]))
    actual = header.ask_rows("tensor_scale", NVFP4_BLOCK, amax[:, None], tensor_scale=amax)
    assert_same_bytes(actual.view(np.float32)[:, 0], np.float32([*expected, np.nan, np.nan]), amax)


@pytest.mark.parametrize("name", MX_BLOCKS)
def test_an_mx_block_has_pythons_values(header, name):
    scaled = blocks.every_product(blocks.mx_scheme(MX_BLOCKS[name], "ceil"))
    actual = header.ask_rows("dequantize", name, blocks.stored(scaled), np.float32)
    assert_same_bytes(actual.view(np.float32)[:, :32], fp8.dequantize(scaled))


def test_an_nvfp4_block_has_pythons_values(header):
    for whole in blocks.TENSOR_SCALES:
        scaled = blocks.every_product(fp8.Scheme.of("nvfp4"), tensor_scale=np.array(whole))
        for type in FLOATS[:3]:
            question = ("dequantize", NVFP4_BLOCK, blocks.stored(scaled), type)
            actual = header.ask_rows(*question, tensor_scale=whole).view(type)[:, :16]
            assert_same_bytes(actual, fp8.dequantize(scaled, dtype=type), note=f"{type} {whole}")
