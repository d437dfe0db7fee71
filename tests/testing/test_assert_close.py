import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit.testing import assert_close

from support import inputs
from support.tensors import to_torch

WIDE = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
X = np.random.default_rng(0).standard_normal((6, 70)).astype(np.float32)


def failure(actual, expected, steps=0):
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected, steps=steps)
    return str(caught.value)


def assert_apart(x, y, steps):
    assert_close(x, y, steps=steps)
    assert_close(y, x, steps=steps)
    assert f"{steps} step" in failure(x, y, steps - 1)


@pytest.mark.parametrize("format", inputs.WITH_DTYPE, ids=str)
def test_a_step_is_a_place_among_the_sorted_values(format):
    line = np.unique(format.values[np.isfinite(format.values)]).astype(format.dtype)
    for steps in (1, 2, 5, len(line) - 1):
        assert_apart(line[steps:], line[:-steps], steps)
        count = len(line) - steps
        assert failure(line[steps:], line[:-steps], steps - 1).startswith(f"{count} of {count} ")


@pytest.mark.parametrize("dtype", WIDE)
def test_a_step_in_a_wide_type_is_nextafter(dtype):
    info = ml_dtypes.finfo(dtype)
    start = np.array([-info.max, -1, -info.smallest_subnormal, -0.0, 0, 0.999, 3], dtype)
    moved = start
    for steps in (1, 2, 3):
        moved = np.nextafter(moved, np.array(np.inf, dtype))
        assert_apart(moved, start, steps)
        assert failure(moved, start, steps - 1).startswith("7 of 7 ")


def test_the_longest_distance_does_not_wrap():
    largest = np.finfo(np.float64).max
    assert_apart(largest, -largest, 2 * 0x7FEF_FFFF_FFFF_FFFF)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [*WIDE, ml_dtypes.float8_e5m2])
def test_special_values(dtype):
    nan, inf, largest = np.nan, np.inf, ml_dtypes.finfo(dtype).max
    assert_close(np.array([nan, inf, -inf, 0.0], dtype), np.array([-nan, inf, -inf, -0.0], dtype))
    signalling = (np.array([inf], dtype).view(f"u{np.dtype(dtype).itemsize}") + 1).view(dtype)
    assert_close(signalling, np.array([nan], dtype))
    for pair in [(inf, largest), (inf, -inf), (nan, inf), (nan, 0)]:
        assert "apart" not in failure(*np.array(pair, dtype), 2**70).splitlines()[1]


def test_nan_is_not_close_to_the_codes_beside_it():
    failure(fp8.cast(np.nan, "e4m3fn"), fp8.cast(448, "e4m3fn"), 5)
    failure(fp8.cast(np.nan, "e4m3fnuz"), fp8.cast(0, "e4m3fnuz"), 5)


def test_a_failure_shows_the_count_the_first_the_worst_and_their_codes():
    expected = fp8.cast(np.ones((300, 1000)), "e4m3fn")
    actual = expected.copy()
    actual[5, 5], actual[100, 7], actual[200, 1], actual[299, 999] = 1.125, 1.25, 4, 0.5
    assert failure(actual, expected, 1).splitlines() == [
        "3 of 300000 float8_e4m3fn elements are more than 1 step apart",
        "  first at (100, 7): actual 1.25 (0x3a), expected 1.0 (0x38), 2 steps apart",
        "  worst at (200, 1): actual 4.0 (0x48), expected 1.0 (0x38), 16 steps apart",
    ]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("move", [jnp.asarray, lambda x: to_torch(x, "cpu")], ids=["jax", "torch"])
def test_libraries_mix(move, dtype):
    x = X.astype(dtype)
    other = x.copy()
    other.view(f"u{x.itemsize}")[2, 3] += 1
    assert_close(move(x).T, x.T)
    assert_apart(move(other), move(x), 1)
    assert "at (3, 2)" in failure(move(other).T, x.T)


def test_layout_and_autograd_do_not_matter():
    assert_close(X.astype(">f4")[::-1], X[::-1].copy())
    assert_close(torch.tensor(X, requires_grad=True) * 1, X)
    assert_close(torch.tensor(2.0).expand(3), np.full(3, 2, np.float32))
    assert_close(torch.empty(0, 3), np.empty((0, 3), np.float32))
    assert "at ()" in failure(torch.tensor(2.0), np.float32(3))


def test_nothing_is_broadcast_or_converted():
    assert failure(np.ones((2, 1)), np.ones(2)) == "shapes differ: actual (2, 1), expected (2,)"
    assert "actual float32, expected float64" in failure(np.float32(1), 1.0)
    assert "types differ" in failure(fp8.cast(0, "e4m3fn"), fp8.cast(0, "e4m3fnuz"))


def test_bad_arguments_are_not_failures():
    with pytest.raises(ValueError, match="negative"):
        assert_close(X, X, steps=-1)
    with pytest.raises(TypeError, match="steps"):
        assert_close(X, X, steps=0.5)
    with pytest.raises(TypeError, match=r"expected holds uint8.*for codes"):
        assert_close(X, fp8.encode(X, "e4m3fn"))


@pytest.mark.parametrize("format", ["e4m3fn", "binary8p4se"])
def test_scaled_arrays_compare_elements_and_scales(format):
    scheme = fp8.Scheme.of("channel", format=format)
    q = fp8.quantize(X, scheme)
    assert_close(fp8.quantize(torch.tensor(X), scheme), q)
    assert_apart(fp8.quantize(X, scheme, rounding="toward_zero"), q, 1)
    nudged = fp8.ScaledArray(q.data, np.nextafter(q.scale, np.float32(9)), scheme)
    assert_apart(nudged, q, 1)
    assert failure(nudged, q).startswith("6 of 6 float32 scales differ")


def test_a_doubled_block_is_not_one_step():
    q = fp8.quantize(X, "mxfp8")
    doubled = fp8.ScaledArray(q.data, q.scale.view(np.uint8) + 1, "mxfp8")
    assert "e8m0fnu scales differ" in failure(doubled, q, 1)


def test_scaled_arrays_need_the_same_layout():
    q = fp8.quantize(X, "channel")
    assert_close(fp8.quantize(X, "tile"), q)  # one block a row in both
    assert "schemes differ" in failure(fp8.quantize(X, "tensor"), q)
    assert "shapes differ" in failure(q.T, q)
    assert "only expected is a ScaledArray" in failure(X, q)


def test_without_subnormals_the_smallest_value_is_one_step_from_zero():
    format = fp8.Format(4, 3, subnormals=False)
    zeros, smallest = np.uint8([0, 5]).view(format.dtype), fp8.cast([2**-6] * 2, format)
    assert_close(zeros, zeros[::-1])
    assert_close(zeros, smallest, steps=1)
    with pytest.raises(AssertionError, match="2 steps apart"):
        assert_close(-smallest, smallest, steps=1)


def test_nvfp4_scales_are_compared_as_stored():
    def nvfp4(scale, tensor_scale):
        data, scales = np.full((1, 8), 0x35, np.uint8), fp8.cast([[scale]], "e4m3fn")
        return fp8.ScaledArray(data, scales, "nvfp4", tensor_scale=tensor_scale)

    assert_close(nvfp4(18, 0.5), nvfp4(16, 0.5), steps=1)
    with pytest.raises(
        AssertionError, match=r"float32 tensor scales differ(.|\n)*e4m3fn scales differ"
    ):
        assert_close(nvfp4(32, 0.25), nvfp4(16, 0.5))
