"""`quantize` and `dequantize` against the reference, on every instruction set."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._spec import reference

from support import inputs, oracle
from support.compare import assert_same_bytes, words

pytestmark = pytest.mark.usefixtures("isa")

every_scaling = pytest.mark.parametrize(
    "scaling", inputs.SCALINGS, ids=lambda s: "-".join(s.values())
)


def check(x, scheme, rounding="nearest_even", scale=None):
    stochastic = rounding == "stochastic"
    random = oracle.random_bits(5, 3, x.shape) if stochastic else None
    codes, scales, each = oracle.quantize(x, scheme, rounding, random, scale)
    stream = {"seed": 5, "offset": 3} if stochastic else {}
    q = fp8.quantize(x, scheme, rounding=rounding, scale=scale, **stream)
    assert q.scale.dtype.name.endswith(scheme.scale_format)
    assert_same_bytes(q.scale, scales.astype(q.scale.dtype), note="scales")
    assert_same_bytes(q.data, codes, x, "codes")

    product, top = scheme.format.values[codes] * each, np.finfo(np.float32).max
    product = np.where(np.isfinite(product), product.clip(-top, top), product)
    expected = np.where(np.isnan(product), np.nan, product).astype(np.float32)
    assert_same_bytes(fp8.dequantize(q), expected, note="values")
    assert_same_bytes(fp8.dequantize(q.T), expected.T, note="transposed values")


@settings(max_examples=150)
@given(data=st.data(), scheme=inputs.schemes())
def test_any_scheme_shape_and_layout(data, scheme):
    x = data.draw(inputs.arrays())
    rounding = data.draw(st.sampled_from([*oracle.DETERMINISTIC, "stochastic"]))
    check(x, scheme, rounding, data.draw(st.sampled_from([None, None, 0.01, 1e-36, 3e7])))


@every_scaling
@pytest.mark.parametrize("format", [*fp8.formats()[:2], *inputs.UNUSUAL[:5], "e8m0fnu"], ids=str)
def test_scales_over_the_whole_of_float32(format, scaling):
    scheme = Scheme(format, (2,), **scaling)
    with np.errstate(over="ignore"):
        powers = np.float32(2.0 ** np.arange(-149, 128, 3))
        amax = np.concatenate([powers, powers * np.float32(scheme.format.max), powers * 1.37])
    amax = np.concatenate([amax, np.nextafter(amax, 0), np.nextafter(amax, np.inf), [0, np.nan]])
    x = np.stack([amax * 0.3, -amax], axis=1).astype(np.float32)
    check(x, scheme)


@every_scaling
def test_given_scales_are_rounded_up_and_keep_nonfinite_values(scaling):
    scale = np.float32(2.0 ** np.linspace(-149, 127.9, 301))[:, None]
    x = np.tile(np.float32([0, -1e-40, 1, -3e38, np.inf, -np.inf, np.nan, 7]), (301, 5))
    for format in ("e4m3fn", "e5m2", "binary8p2ue"):
        for dtype in (np.float32, np.float64):
            check(x, Scheme(format, (1, -1), **scaling), scale=scale.astype(dtype))
    check(x[:3], Scheme("e5m2", (1, 8), **scaling), scale=np.float16([[0.1], [6e-8], [65504]]))


@pytest.mark.parametrize("preset", ["tensor", "channel", "tile", "block", "mxfp8"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_nonfinite_value_spoils_only_its_block(preset, dtype):
    x = np.random.default_rng(0).standard_normal((130, 200)).astype(dtype)
    x[1, 5], x[129, 199], x[7] = np.nan, -np.inf, 0
    check(x, Scheme.of(preset))


@every_scaling
@pytest.mark.parametrize(
    "size", [16, 32, 128, 576, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 64, 4096))]
)
def test_long_runs_of_blocks(size, scaling):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20_000 // size + 3, size))
    x *= 2.0 ** rng.uniform(-9, 3, (len(x), 1))
    x[1], x[-2, 3] = 0, np.inf
    for format, dtype in (("e4m3fn", "f4"), ("e5m2fnuz", "f2"), ("e2m1fn", ml_dtypes.bfloat16)):
        check(x.astype(dtype), Scheme(format, (1, size), **scaling))


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((3, 300_001), None),
        ((3, 300_001), (1, -1)),
        ((3, 300_001), (3, 200_000)),
        ((200, 4500), (1, -1)),
        ((200, 4500), (1, 3000)),
        ((200, 4500), (128, 128)),
        ((200, 4500), (-1, 1)),
        ((9000, 100), (-1, 1)),
        ((9000, 100), (-1, 7)),
        ((3, 300, 1000), (2, -1, 7)),
    ],
    ids=str,
)
def test_large_arrays_on_several_threads(shape, block, monkeypatch):
    monkeypatch.setattr("fp8kit._backends.native.runtime.threads", 3)
    x = inputs.spread_out(np.random.default_rng(0), shape).astype(np.float32)
    check(x, Scheme("e4m3fn", block))
    check(np.asfortranarray(x)[::-1], Scheme("e4m3fn", block))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e8m0fnu"])
def test_dequantizing_every_code(name, dtype):
    format = fp8.Format.of(name)
    scale = np.float32([0.3, 1e-7, 1.2345e-40, 146.3, 3e38, 7.59e35, -2, 0, np.inf, np.nan])
    data = np.tile(np.arange(256, dtype=np.uint8), (len(scale), 1))
    actual = fp8.dequantize(
        fp8.ScaledArray(data, scale[:, None], Scheme(name, (1, -1))), dtype=dtype
    )
    expected = [
        [reference.dequantize(c, s, format, dtype) for c in range(256)] for s in scale.tolist()
    ]
    assert actual.dtype.name == dtype
    assert_same_bytes(actual, np.array(expected).astype(actual.dtype))


@pytest.mark.parametrize("block", [1, 32])
def test_dequantizing_with_every_power_of_two_scale(block):
    # Three more than a whole number of vectors.
    scale = np.arange(259).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    ones = np.ones(len(scale) * block, ml_dtypes.float8_e4m3fn)
    q = fp8.ScaledArray(ones, scale, Scheme("e4m3fn", (block,), scale_format="e8m0fnu"))
    assert_same_bytes(fp8.dequantize(q), scale.astype(np.float32).repeat(block))


@every_scaling
def test_equal_to_the_reference_value_by_value(scaling):
    scheme = Scheme("e4m3fn", (1, -1), **scaling)
    x = inputs.spread_out(np.random.default_rng(0), (6, 40)) * [
        [1e-42],
        [1e-9],
        [1],
        [1e9],
        [1e36],
        [0],
    ]
    q = fp8.quantize(x, scheme)
    for row, codes, stored in zip(x.tolist(), words(q.data), q.scale, strict=True):
        scale = reference.block_scale(row, scheme)
        assert float(stored[0]) == scale
        assert codes.tolist() == [reference.quantize(value, scale, scheme.format) for value in row]
