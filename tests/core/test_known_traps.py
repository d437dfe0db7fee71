"""Each row of "Cases that are easy to get wrong" in docs/numerics.md."""

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Scheme

from support.compare import assert_same_bytes, words

PRESETS = ["tensor", "channel", "tile", "block", "mxfp8"]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("value", "format", "overflow", "right"),
    [
        (np.float64(1.0625 + 2**-40), "e4m3fn", "nonfinite", 1.125),
        (np.float64(61439.99999999999), "e5m2", "nonfinite", 57344),
        (np.float32(464), "e4m3fn", "nonfinite", 448),
        (np.float32(465), "e4m3fn", "nonfinite", np.nan),
        (np.float32(480), "e4m3fn", "nonfinite", np.nan),
        (np.float32(np.nan), "e4m3fn", "saturate", np.nan),
        (np.float32(-1e-7), "e4m3fnuz", "nonfinite", 0.0),
        (np.float32(0.015), "e4m3fn", "nonfinite", 2**-6),
        (np.float32(126.24), "e4m3fn", "nonfinite", 128),
        (np.float32(1.25 * 2**-127), "e8m0fnu", "nonfinite", 2**-127),
        (np.float16(65504), "e5m3fnu", "nonfinite", np.nan),
        (np.float16(65504), "e5m3fnu", "saturate", 61440),
    ],
)
def test_single_values(value, format, overflow, right):
    x = np.full(77, value)  # whole vectors and a tail
    assert_same_bytes(fp8.round(x, format, overflow=overflow), np.full(77, right, x.dtype))


def test_the_ends_of_e8m0_as_scales():
    data = fp8.cast(np.ones((2, 32)), "e4m3fn")
    values = fp8.dequantize(fp8.ScaledArray(data, np.uint8([[0], [255]]), "mxfp8"))
    assert (values[0] == 2.0**-127).all()
    assert np.isnan(values[1]).all()


def test_stochastic_rounding_is_unbiased_below_the_smallest_subnormal():
    rounded = fp8.round(np.full(1 << 20, 2.0**-18), "e5m2", rounding="stochastic", seed=0)
    assert rounded.mean() == pytest.approx(2.0**-18, rel=0.01)


def test_a_row_of_zeros():
    q = fp8.quantize([[0.0, 0.0], [1.0, 2.0]], "channel")
    assert q.scale[0, 0] == 1
    assert fp8.dequantize(q)[0].tolist() == [0, 0]


def test_a_tiny_tensor():
    values = fp8.dequantize(fp8.quantize([1e-37, 0], "tensor"))
    np.testing.assert_allclose(values, [1e-37, 0], rtol=2**-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_largest_float16_comes_back_finite(preset):
    values = fp8.dequantize(fp8.quantize(np.float16([65504, 1]), preset), dtype="float16")
    assert values[0] == 65504
    assert np.isfinite(values).all()


def test_finite_in_finite_out():
    assert np.isfinite(fp8.dequantize(fp8.quantize(np.float32([3.4e38]), "mxfp8")))
    assert np.isfinite(fp8.dequantize(fp8.quantize([1e300], "tensor")))
    assert fp8.quantize([1000.0], "tensor", scale=1e-36).data == 448


def test_the_mx_scale_is_found_exactly():
    amax = np.float32(448 * 2**20)
    x = np.float32([[amax], [np.nextafter(amax, np.inf)]])
    assert words(fp8.quantize(x, "mxfp8").scale).tolist() == [[147], [148]]


@pytest.mark.parametrize(("rule", "right"), [("ceil", 960), ("floor", 896)])
def test_both_mx_rules(rule, right):
    scheme = Scheme("e4m3fn", (1, 32), scale_format="e8m0fnu", scale_rule=rule)
    assert fp8.dequantize(fp8.quantize([957.0], scheme)) == right


def test_a_partial_block_comes_last():
    x = np.full((192, 1), 448.0)
    x[100] *= 4
    assert fp8.quantize(x, "block").scale.tolist() == [[4], [1]]


@pytest.mark.usefixtures("isa")
def test_awkward_layouts_give_the_bytes_of_a_plain_copy():
    x = np.random.default_rng(0).standard_normal((70, 130)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (
        x.T,
        x[::-1, ::-1],
        np.broadcast_to(x[:, :1], x.shape),
        x.astype(">f4"),
        unaligned,
    ):
        plain = np.array(view, np.float32, order="C")
        assert (
            fp8.cast(view, "e4m3fn").tobytes()
            == plain.astype(fp8.Format.of("e4m3fn").dtype).tobytes()
        )
        assert_same_bytes(fp8.quantize(view, "tile").data, fp8.quantize(plain, "tile").data)


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 4096
    x = np.zeros(count, np.float16)  # untouched pages take no memory
    x[-1000:] = tail = np.linspace(1, 3, 1000, dtype=np.float16)
    stochastic = {"rounding": "stochastic", "seed": 1}
    expected = fp8.encode(tail, "e4m3fn", offset=count - 1000, **stochastic)
    assert_same_bytes(fp8.encode(x, "e4m3fn", **stochastic)[-1000:], expected)
    q, small = fp8.quantize(x, "mxfp8"), fp8.quantize(x[-4096:], "mxfp8")
    assert_same_bytes(q.data[-4096:], small.data)
    assert_same_bytes(q.scale[-128:], small.scale)
