"""The portable shaders give the CPU's bytes on lavapipe."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit.compilers import spirv

from support import inputs, oracle, vulkan
from support.compare import assert_same_bytes
from support.needs import tool

FLOATS = ("float16", "bfloat16", "float32")
P3109_CORNERS = map(fp8.Format.of, ("binary8p1se", "binary8p7sf", "binary8p1uf", "binary8p8ue"))
VARIED = (*inputs.WITH_DTYPE, *inputs.UNUSUAL, *P3109_CORNERS)


@pytest.fixture(autouse=True)
def _tools():
    tool("glslang")
    vulkan.device()


def shader(source, target, **options):
    module = spirv.binary(source, target, **options)
    assembly = vulkan.validated(module)
    assert re.findall(r"OpCapability (\w+)", assembly) == ["Shader"]
    assert set(re.findall(r"OpType(Int|Float) (\d+)", assembly)) == {("Int", "32")}
    dtype = getattr(ml_dtypes, target, target) if target in FLOATS else np.uint8
    return vulkan.Shader(module, dtype)


def check_encoding(format, source, rounding, overflow):
    x = vulkan.hard_inputs(format, source)
    stream = {"seed": 0x9E3779B97F4A7C15, "offset": 2**40 + 5} if rounding == "stochastic" else {}
    actual = shader(source, format, rounding=rounding, overflow=overflow)(x, **stream)
    expected = fp8.encode(x, format, rounding=rounding, overflow=overflow, **stream)
    assert_same_bytes(actual, expected, x, f"{source}, {rounding}, {overflow}")


def check_decoding(format, target):
    codes = np.arange(2**format.bits).astype(np.uint8)
    expected = fp8.decode(codes, format, dtype=target)
    assert_same_bytes(shader(format, target)(codes), expected, codes, target)


# Each mode meets each source type once, and each of the formats appears at least twice.
@pytest.mark.parametrize(
    ("format", "source", "rounding", "overflow"),
    [
        (format, source, *mode)
        for format, (source, mode) in zip(
            itertools.cycle(VARIED), itertools.product(FLOATS, oracle.MODES)
        )
    ],
    ids=str,
)
def test_encoding(format, source, rounding, overflow):
    check_encoding(format, source, rounding, overflow)


def test_overflow_to_infinity_in_a_format_without_it():
    check_encoding(fp8.Format.of("binary8p4uf"), "float32", "nearest_even", "infinity")


@pytest.mark.parametrize(("format", "target"), list(zip(VARIED, itertools.cycle(FLOATS))), ids=str)
def test_decoding(format, target):
    check_decoding(format, target)


@pytest.mark.slow
@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_every_mode_of_every_format(format):
    for number, mode in enumerate(oracle.MODES, inputs.FORMATS.index(format)):
        check_encoding(format, FLOATS[(number + number // 3) % 3], *mode)
    for target in FLOATS:
        check_decoding(format, target)


@pytest.fixture(scope="module")
def stochastic():
    tool("glslang")
    return shader("float32", "e5m2", rounding="stochastic")


@pytest.mark.parametrize("seed", [0, 2**32, 2**64 - 1])
def test_seed_and_offset_are_the_references(stochastic, seed):
    x = np.random.default_rng(0).uniform(1, 2, 203).astype(np.float32)
    for offset in (*range(9), 2**32 - 99, 2**35 - 101, 2**63 + 7, 2**64 - 102):
        random = oracle.random_bits(seed, offset, x.shape)
        expected = oracle.encode(x, fp8.Format.of("e5m2"), "stochastic", "nonfinite", random)
        assert_same_bytes(stochastic(x, seed, offset), expected, x, f"offset {offset}")


def test_all_16_random_bits_count(stochastic):
    x, expected = vulkan.stochastic_thresholds(fp8.Format.of("e5m2"), seed=7)
    assert_same_bytes(stochastic(x, seed=7), expected, x)


@pytest.mark.parametrize("workgroups", [1, 3, 500])
def test_any_number_of_workgroups_converts_everything(stochastic, workgroups):
    x = np.random.default_rng(0).standard_normal(5001, np.float32)
    expected = fp8.encode(x, "e5m2", rounding="stochastic", seed=3)
    assert_same_bytes(stochastic(x, seed=3, workgroups=workgroups), expected, x)


@pytest.mark.parametrize(
    ("source", "target"), [("float16", "e4m3fn"), ("e4m3fn", "float16"), ("e4m3fn", "float32")]
)
def test_a_partial_word_keeps_its_other_bytes(source, target):
    run = shader(source, target)
    for count in (*range(9), 255, 256, 257):
        x = np.linspace(-400, 400, count).astype(np.float16)
        x = x if source == "float16" else fp8.cast(x, source)
        assert_same_bytes(run(x), fp8.cast(x, target), note=f"{count} elements")


def test_what_raises_on_the_cpu():
    x = np.array([np.nan, -np.nan, -6], np.float32)
    assert shader("float32", "e2m1fn")(x).tolist() == [0, 0, 15]
    assert np.isnan(shader("e2m1fn", "float32")(np.arange(16, 256).astype(np.uint8))).all()
