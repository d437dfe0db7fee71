"""Products by packed FP4 weights, which the core computes in integers."""

import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8kit as fp8
from fp8kit._backends.native import _core, panels, runtime

from support import remote
from support.compare import assert_same_bytes
from support.needs import tool
from support.products import assert_within_bound, features_of, only_by, values

BFLOAT16 = ml_dtypes.bfloat16
PRESETS = ["nvfp4", "mxfp4"]
UNPACKED = dataclasses.replace(fp8.Scheme.of("nvfp4"), packed=False)
LEFT = [np.float32, np.float16, BFLOAT16, "tensor", "tile", "mxfp8", "nvfp4", "mxfp4", UNPACKED]


@pytest.fixture
def integers(isa, monkeypatch):
    """Each instruction set, with no other method to fall back on if it has this one."""
    if "integers" in _core.product_features(runtime.isa):
        only_by(monkeypatch, "integers")


def normal(*shape):
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-2, 3, shape)).astype(np.float32)


def as_kind(x, kind):
    return x.astype(kind) if isinstance(kind, type) else fp8.quantize(x, kind)


def packed(codes, scales, scheme, tensor_scale=None):
    """Weights of shape (K, N), from a code for each element of (N, K) and the scales' codes."""
    scheme = fp8.Scheme.of(scheme)
    data = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    scales = np.broadcast_to(np.uint8(scales), (len(codes), codes.shape[1] // scheme.block[1]))
    whole = np.float32(tensor_scale or 1) if scheme.tensor_scale else None
    scales = scales.copy().view(fp8.Format.of(scheme.scale_format).dtype)
    return fp8.ScaledArray(data, scales, scheme, tensor_scale=whole).T


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("left", LEFT, ids=str)
def test_every_kind_of_left_factor(left, scheme):
    w = fp8.quantize(normal(71, 1126), scheme).T
    for rows in 1, 2, 3, 4, 17:
        x = as_kind(normal(rows, 1126), left)
        assert_within_bound(fp8.matmul(x, w), x, w)
    assert_within_bound(fp8.matmul(w.T, x.T), w.T, x.T)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("scheme", PRESETS)
def test_every_length_of_a_last_step(scheme):
    for depth in [*range(2, 36, 2), *range(48, 290, 16), 1022, 1026]:
        w = fp8.quantize(normal(21, depth), scheme).T
        for rows in 1, 5:
            x = normal(rows, depth).astype(BFLOAT16).clip(1, 3)
            assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    "scheme",
    [
        fp8.Scheme("e2m1fn", (1, 128), packed=True),
        fp8.Scheme("e2m1fn", (1, -1), scale_format="bfloat16", packed=True),
        fp8.Scheme("e2m1fn", (1, 48), scale_format="e8m0fnu", packed=True),
        fp8.Scheme("e2m1fn", (1, 512), scale_format="e8m0fnu", packed=True),
        fp8.Scheme("e2m1fn", (1, 64), scale_format="e4m3fn", packed=True),
        fp8.Scheme(fp8.Format(1, 2, nan=None, infinity=False), (1, 16), packed=True),
    ],
    ids=str,
)
def test_other_blocks_scales_and_formats(scheme, rows):
    x, w = normal(rows, 1300), fp8.quantize(normal(40, 1300), scheme).T
    assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("rows", [1, 6])
def test_any_layout(rows):
    w = fp8.quantize(normal(70, 640), "nvfp4")
    layouts = np.asfortranarray, lambda a: a[::-1, ::-1].copy()[::-1, ::-1]
    stored = [
        fp8.ScaledArray(lay(w.data), lay(w.scale), w.scheme, tensor_scale=w.tensor_scale).T
        for lay in layouts
    ]
    across = fp8.quantize(normal(640, 70), dataclasses.replace(w.scheme, block=(16, 1)))
    for right in *stored, across, w[3:60:2].T:
        for x in normal(rows, 640), normal(640, rows).T, normal(rows, 1280)[:, ::-2]:
            assert_within_bound(fp8.matmul(x, right), x, right)
    x, right = normal(rows, 128), w[:, 64:192].T
    assert_within_bound(fp8.matmul(x, right), x, right)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("block", [(1, 16), (16, 16), (5, 32), (1, -1), None])
def test_unpacked_codes_are_packed_for_many_rows(block):
    scheme = dataclasses.replace(UNPACKED, block=block)
    turned = dataclasses.replace(scheme, block=block and block[::-1])
    rights = fp8.quantize(normal(2, 70, 150), scheme).mT, fp8.quantize(normal(150, 70), turned)
    for x in (
        fp8.quantize(normal(150, 66), dataclasses.replace(UNPACKED, block=(16, 1))).T,
        as_kind(normal(2, 64, 150), BFLOAT16),
    ):
        for right in rights:
            assert_within_bound(fp8.matmul(x, right), x, right)
    for right in rights:
        right.data.view(np.uint8)[..., 3, 5] = 16
        with pytest.raises(ValueError, match="holds higher ones"):
            fp8.matmul(x, right)


@pytest.mark.usefixtures("integers")
def test_batches_and_vectors():
    w, stack = fp8.quantize(normal(35, 256), "nvfp4"), fp8.quantize(normal(3, 35, 256), "mxfp4")
    for x in normal(256), normal(2, 3, 1, 256), fp8.quantize(normal(3, 5, 256), "nvfp4"):
        for right in w.T, stack.mT:
            start = normal(35)
            assert_within_bound(fp8.matmul(x, right, initial=start), x, right, start)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("rows", [1, 5])
def test_sums_of_small_integers_are_exact(rows):
    """Also at the ends of every digit and weight, where a 16-bit or a 32-bit sum would wrap."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (40, 256))
    codes[0], codes[1] = 7, 15
    w = packed(codes, 127, "mxfp4")
    x = rng.integers(-2000, 2000, (rows, 256)).astype(np.float32)
    assert np.array_equal(fp8.matmul(x, w), values(x) @ values(w))
    for top in 0x7E8080, 0x7E7F7F, 0x7F7F7F, 0x7FFFFF, 0x800000:
        for sign in 1, -1:
            x = np.full((rows, 256), sign * top, np.float32)
            assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("rows", [1, 2, 20])
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("left", [np.float32, BFLOAT16, "tensor", "mxfp8"], ids=str)
@pytest.mark.parametrize("gap", [9, 14, 20, 40])
def test_small_elements_count_where_the_large_meet_zeros(gap, left, scheme, rows):
    """Fixed point under each group's largest element would lose the whole of such a sum."""
    rng = np.random.default_rng(gap)
    x, codes = rng.uniform(1, 2, (rows, 1280)) * 2.0**-gap, rng.integers(1, 8, (70, 1280))
    x[:, 5::256], codes[::3, 5::256] = 1.7, 0
    codes[::3, np.arange(1280) % 256 >= 16] = 0
    if isinstance(left, str):
        left = fp8.Scheme.of(left, format="e5m2")
    x, w = as_kind(x, left), packed(codes, 100, scheme)
    assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("left", [np.float32, BFLOAT16, "tile"], ids=str)
def test_rows_of_every_magnitude_at_once(isa, left, rows):
    rng = np.random.default_rng(1)
    for low, high in (-149, 80), (-30, 0), (-149, -120), (60, 120):
        x = as_kind(rng.uniform(-2, 2, (rows, 320)) * 2.0 ** rng.integers(low, high, 320), left)
        w = packed(rng.integers(0, 16, (33, 320)) * (rng.random((33, 320)) < 0.05), 120, "mxfp4")
        assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.parametrize("rows", [1, 4, 40])
def test_rows_that_integers_decline_stay_in_the_core(isa, rows, monkeypatch):
    only_by(monkeypatch, "integers", "few_rows", "strips")
    x, w = np.exp(normal(rows, 512).clip(-4, 4) * 8), fp8.quantize(normal(70, 512), "nvfp4").T
    for left in x, x.astype(BFLOAT16), np.where(np.arange(512) == 9, np.nan, x):
        assert_within_bound(fp8.matmul(left, w), left, w)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("x_power", [-140, -70, 0, 70, 110])
def test_every_code_of_a_scale(isa, x_power, rows):
    """Zero, subnormal, negative and NaN ones too, and those that dequantizing clamps."""
    x = np.abs(normal(rows, 64)).clip(1, 3) * np.float32(2.0**x_power)
    codes = np.resize(np.arange(1, 8), (4, 64))
    for scheme, tensor_scale in ("mxfp4", None), *(("nvfp4", g) for g in (1e-38, 1e-4, 3e36)):
        for code in *range(10), 60, 125, 126, 127, 128, 129, 200, 227, 228, 252, 253, 254, 255:
            w = packed(codes, code, scheme, tensor_scale)
            assert_within_bound(fp8.matmul(x, w), x, w)
            assert_within_bound(fp8.matmul(w.T, w), w.T, w)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("scheme", PRESETS)
def test_zeros_under_the_least_scale_stay_on_the_quick_path(scheme, rows):
    """Other tools give a block of zeros the scale whose code is 0."""
    codes, scales = np.resize(np.arange(16), (70, 256)), np.full((70, 1), 110)
    codes[::9], scales[::9] = 0, 0
    x, w = normal(rows, 256), packed(codes, scales, scheme)
    x[-1, 128:], x[1:2] = 0, 0
    assert_within_bound(fp8.matmul(x, w), x, w)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_reach_just_their_outputs(isa, special, scheme, rows):
    x, w = normal(rows, 300), normal(70, 300)
    x[:, 288:], w[33, 299] = 0, special  # zero times NaN is NaN
    right = fp8.quantize(w, scheme).T
    product = fp8.matmul(x, right)
    assert np.isnan(product).sum() == rows
    assert_within_bound(product, x, right)
    x[-1, 7] = special
    right = fp8.quantize(normal(70, 300), scheme).T
    for left in x, x.astype(BFLOAT16), fp8.cast(x, "e5m2"), fp8.quantize(x, scheme):
        assert_within_bound(fp8.matmul(left, right), left, right)


@pytest.mark.parametrize("shape", [(1, 2050, 1500), (300, 1100, 150), (66, 40000, 70)], ids=str)
def test_several_slabs_and_any_threads(shape, monkeypatch):
    only_by(monkeypatch, "integers")
    rows, depth, columns = shape
    x, w = as_kind(normal(rows, depth), "tile"), normal(columns, depth)
    w[7] = 0
    w, results = fp8.quantize(w, "nvfp4").T, []
    for threads in (1, 2, 7):
        monkeypatch.setattr(runtime, "threads", threads)
        results.append(fp8.matmul(x, w))
    assert_within_bound(results[0], x, w)
    assert_same_bytes(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("along_k", [True, False])
def test_packed_weights_are_not_unpacked_whole(rows, along_k):
    scales = np.ones((8192, 256), ml_dtypes.float8_e8m0fnu)
    w = fp8.ScaledArray(np.full((8192, 4096), 0x22, np.uint8), scales, "mxfp4")
    x = np.ones((rows, 8192), np.float32)
    tracemalloc.start()
    product = fp8.matmul(x, w.T if along_k else w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (product == 8192).all()
    assert peak < w.data.nbytes * 0.6


@st.composite
def factors(draw, shape):
    x = normal(*shape) * np.float32(draw(st.sampled_from([1, 1e-12, 1e9])))
    if not draw(st.integers(0, 3)):
        kind = draw(st.sampled_from([np.float64, BFLOAT16, "channel", fp8.Scheme("e5m2", (3, 7))]))
        return as_kind(x, kind)
    block = [1] * len(shape)
    block[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([16, 32, 6, -1]))
    scales = draw(st.sampled_from(["e4m3fn", "e8m0fnu", "float32"]))
    format = draw(st.sampled_from(["e2m1fn", "e2m1fn", fp8.Format(3, 0, nan=None, infinity=False)]))
    flags = {"packed": True, "tensor_scale": scales == "e4m3fn"}
    return fp8.quantize(x, fp8.Scheme(format, block, scale_format=scales, **flags))


@st.composite
def products(draw):
    rows, depth, columns = (draw(st.sampled_from([2, 18, 70, 130])) for _ in range(3))
    shapes = (
        draw(st.sampled_from([matrix, matrix, (2, *matrix), (depth,)]))
        for matrix in ((rows, depth), (depth, columns))
    )
    return [draw(factors(shape)) for shape in shapes]


@settings(max_examples=400)
@given(products(), st.sampled_from([1 << 21, 700]), st.sampled_from(_core.instruction_sets()))
def test_packing_along_any_axis_of_either_factor(product, panel, isa):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "isa", _core.instruction_sets().index(isa))
        patch.setattr(_core, "product_features", lambda _: features_of(isa))
        patch.setattr(panels, "_PANEL", panel)
        patch.setattr(panels, "_LONGEST", 51)
        actual = fp8.matmul(*product)
    assert_within_bound(actual, *product)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("cpu", "expected"), [("cortex-a53", ["neon"]), ("cortex-a76", ["neon", "integers"])]
)
def test_only_arm_cpus_with_a_dot_product_are_offered_it(cpu, expected):
    core = remote.RemoteCore(tool("qemu-aarch64"), "-cpu", cpu, remote.build("arm64"))
    core.close()
    assert core.product_features == expected
