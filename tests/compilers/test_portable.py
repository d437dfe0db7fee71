"""The portable back end gives the native core's bytes. NumPy runs it here, with no compiling."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends import choose

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.tensors import to_torch, to_words

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@contextlib.contextmanager
def portable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "forced", "portable")
        yield


def same(verb, x, *arguments, **options):
    if options.get("rounding") == "stochastic" and "random_bits" not in options:
        options.setdefault("seed", 2**63 + 5)
    expected = verb(x, *arguments, **options)
    with portable():
        actual = verb(x, *arguments, **options)
    pairs = [(actual, expected)]
    if verb is fp8.quantize:
        pairs = [(actual.scale, expected.scale), (actual.data, expected.data)]
    for ours, theirs in pairs:
        assert (ours.dtype, ours.shape, ours.flags.c_contiguous) == (
            theirs.dtype,
            theirs.shape,
            True,
        )
        assert_same_bytes(ours, theirs, note=f"{arguments} {options}")
    return expected


def same_scaling(x, scheme, **options):
    scaled = same(fp8.quantize, x, scheme, **options)
    for dtype in FLOATS:
        same(fp8.dequantize, scaled, dtype=dtype)


@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_every_format_and_mode(format):
    between = inputs.spread_out(np.random.default_rng(0), 500, format).clip(-3e38, 3e38)
    for dtype in (np.float32, np.float64):
        x = np.append(inputs.edges(format, dtype), dtype(between))
        for rounding, overflow in oracle.MODES:
            same(fp8.encode, x, format, rounding=rounding, overflow=overflow)
        same(fp8.round, x, format)
    for name in ("float16", "bfloat16"):
        same(fp8.round, inputs.accepted(inputs.all_16_bit(name), format), format)
    for dtype in FLOATS:
        same(fp8.decode, np.arange(2**format.bits, dtype=np.uint8), format, dtype=dtype)


@pytest.mark.parametrize("format", inputs.WITH_DTYPE, ids=str)
def test_from_a_format(format):
    x = np.arange(2**format.bits, dtype=np.uint8).view(format.dtype)
    same(fp8.cast, x, "e4m3fn")
    same(fp8.round, x, "e3m4")
    same_scaling(x, Scheme(block=(3,)))


@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers(dtype):
    ties = np.uint64([1, 17, 19, 2**24 + 1])[:, None] << np.arange(64, dtype=np.uint64)
    x = np.concatenate([ties - 1, ties, ties + 1, ~ties, ~ties + 1], axis=1).astype(dtype)
    for bias in (7, -20, -50):
        for rounding in ("nearest_even", "toward_positive", "stochastic"):
            same(fp8.encode, x, fp8.Format(4, 3, bias=bias), rounding=rounding)
    same_scaling(x, Scheme(block=(1, 4)))


@pytest.mark.parametrize("offset", [0, 3, 2**34 - 16, 2**35 - 16, 2**64 - 1])
def test_the_random_stream(offset):
    x = np.random.default_rng(0).standard_normal((40, 261))
    for seed in (1, 2**32 - 1, 2**64 - 1):
        same(fp8.encode, x, "e4m3fn", rounding="stochastic", seed=seed, offset=offset)
    bits = np.random.default_rng(offset).integers(65536, size=x.shape, dtype=np.uint16)
    same(fp8.encode, x, "e4m3fn", rounding="stochastic", random_bits=bits)


@settings(max_examples=200)
@given(st.data(), inputs.schemes(), st.sampled_from(oracle.ROUNDINGS))
def test_any_scheme_and_layout(data, scheme, rounding):
    same_scaling(data.draw(inputs.arrays(scheme.format)), scheme, rounding=rounding)


@pytest.mark.parametrize("scaling", inputs.SCALINGS, ids=lambda s: "-".join(s.values()))
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", *inputs.UNUSUAL[:4:3]], ids=str)
def test_scales_over_the_whole_of_float32(format, scaling):
    scheme, rng = Scheme(format, (1, -1), **scaling), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        powers = np.float32(2.0 ** np.arange(-149, 128))
        amax = np.concatenate([powers, powers * np.float32(scheme.format.max), powers * 1.37])
        amax = np.concatenate([amax, np.nextafter(amax, 0), np.nextafter(amax, np.inf)])[:, None]
        # Within an ulp of a midpoint times the scale, an approximate quotient is wrong.
        midpoints = rng.choice(oracle.breakpoints(scheme.format)[:-3], (len(amax), 16))
        x = np.hstack([-amax, np.float32(midpoints / scheme.format.max * amax)])
    same_scaling(x, scheme)
    same_scaling(x, scheme, rounding="toward_positive")
    scale = np.float32(2.0 ** np.linspace(-149, 127.9, 301))[:, None]
    x = np.tile(np.float32([0, -1e-40, 1, -3e38, np.inf, -np.inf, -np.nan, 7]), (301, 1))
    same_scaling(x, scheme, scale=scale)


def test_every_code_times_any_scale():
    scale = np.random.default_rng(0).integers(2**32, size=(2000, 1), dtype=np.uint32).view("f4")
    scale[:4, 0] = 0, np.inf, -np.inf, np.nan
    codes = np.tile(np.arange(256, dtype=np.uint8), (2000, 1))
    for format in ("e5m2", "binary8p8ue"):
        scaled = fp8.ScaledArray(codes, scale, Scheme(format, (1, -1)))
        for dtype in FLOATS:
            same(fp8.dequantize, scaled, dtype=dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int64, np.uint16, bool])
def test_torch_tensors(dtype):
    x = (np.random.default_rng(0).standard_normal((33, 70)) ** 2 * 100).astype(dtype)
    tensor, random = to_torch(x, "cpu"), {"rounding": "stochastic", "seed": 2**63 + 5}
    with portable():
        out = torch.empty(70, 33, dtype=torch.float8_e5m2)
        assert fp8.cast(tensor.T, "e5m2", **random, out=out) is out
        scaled = [fp8.quantize(tensor, "mxfp8"), fp8.quantize(tensor, "tile", scale=0.3)]
        values = [fp8.dequantize(each.T, dtype="bfloat16") for each in scaled]
        with torch.autocast("cpu"):
            product = fp8.matmul(scaled[0], scaled[1].T, bias=np.ones(33))
    assert_same_bytes(to_words(out), fp8.cast(x.T, "e5m2", **random))
    expected = [fp8.quantize(x, "mxfp8"), fp8.quantize(x, "tile", scale=0.3)]
    for ours, theirs in zip(values, expected, strict=True):
        assert_same_bytes(to_words(ours), fp8.dequantize(theirs.T, dtype="bfloat16"))
    np.testing.assert_allclose(product, fp8.matmul(expected[0], expected[1].T) + 1, rtol=1e-5)


def test_a_device_without_kernels_trains():
    """No value can be read on meta, so nothing waits for one."""
    x = torch.empty(5, 70, device="meta")
    scaled = fp8.quantize(x, "mxfp8", rounding="stochastic")
    assert (scaled.scale.shape, scaled.scale.dtype) == ((5, 3), torch.float8_e8m0fnu)
    assert fp8.matmul(scaled, scaled.T, bias=1.0).shape == (5, 5)
    with pytest.raises(ValueError, match="emulated for eager arrays on the CPU"):
        fp8.matmul(*[fp8.cast(x[:, :5], "e5m2")] * 2, accumulator="hopper")

    def results():
        torch.manual_seed(0)
        layer, x = fp8.torch.Linear(70, 9, recipe="delayed"), torch.randn(5, 70).requires_grad_()
        for _ in range(2):
            layer(x).square().sum().backward()
        return x.grad, layer.weight.grad

    with portable():
        actual = results()
    torch.testing.assert_close(actual, results())
