"""Large products that the core computes itself. They need AVX2 or AVX-512."""

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import _core, runtime

from support import inputs
from support.compare import assert_same_bytes
from support.products import assert_within_bound, only_by


def pytest_generate_tests(metafunc):
    names = ["avx2", *(name for name in _core.instruction_sets() if name == "avx512")]
    builds = [pytest.param((name, None), id=name) for name in names]
    builds += [
        pytest.param((name, kind), id=f"{name}-{kind}", marks=pytest.mark.slow)
        for name in names
        for kind in ("clang", "sanitized")
    ]
    metafunc.parametrize("strips", builds, indirect=True)


@pytest.fixture(autouse=True)
def strips(request, use_isa, monkeypatch):
    use_isa(*request.param)
    only_by(monkeypatch, "strips")


def normal(*shape):
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape)).astype(np.float32)


def layouts(rows, depth, scheme):
    """Matrices of one shape: along K, across it, and contiguous along neither axis."""
    along = fp8.quantize(normal(rows, depth), scheme)
    reversed_twice = along.data[::-1, ::-1].copy()[::-1, ::-1]
    return [
        along,
        fp8.ScaledArray(np.asfortranarray(along.data), along.scale, along.scheme),
        fp8.ScaledArray(reversed_twice, np.asfortranarray(along.scale), along.scheme),
    ]


@pytest.mark.parametrize(
    "scheme",
    [
        *("tensor", "channel", "tile", "block", "mxfp8"),
        fp8.Scheme("e5m2", (3, 20), scale_format="bfloat16"),
        fp8.Scheme("e4m3fnuz", (-1, 7), scale_format="float16"),
        fp8.Scheme("e3m2fn", (1, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(65, 530, 207), (72, 3, 96), (131, 256, 66)], ids=str)
def test_ragged_edges_in_every_layout(scheme, shape):
    rows, depth, columns = shape
    for a in layouts(rows, depth, scheme):
        for b in layouts(columns, depth, scheme):
            assert_within_bound(fp8.matmul(a, b.T), a, b.T)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_wide_operands_are_never_rounded(dtype, order):
    x = normal(70, 277).astype(dtype, order=order)
    identity = fp8.cast(np.eye(277), "e4m3fn")
    assert np.array_equal(fp8.matmul(x, identity), x.astype(np.float32))
    assert np.array_equal(fp8.matmul(identity, x.T), x.T.astype(np.float32))


@pytest.mark.parametrize("scale", [1.0, 3e-5, 2.0**-140, 3e37])
def test_every_code_is_widened_as_dequantize_does(scale):
    for format in inputs.FORMATS:
        codes = np.resize(np.flatnonzero(np.isfinite(format.values)), (68, 72)).astype(np.uint8)
        w = fp8.ScaledArray(codes, np.float32(scale), fp8.Scheme(format))
        assert np.array_equal(fp8.matmul(np.eye(68, dtype="f4"), w), fp8.dequantize(w)), format


@pytest.mark.parametrize("shape", [(2100, 1300, 70), (66, 33000, 65)], ids=str)
def test_several_slabs_and_any_threads(shape, monkeypatch):
    rows, depth, columns = shape
    a, b = fp8.quantize(normal(rows, depth), "tile"), fp8.quantize(normal(columns, depth), "block")
    results, initial = [], normal(columns)
    for threads in (1, 2, 7):
        monkeypatch.setattr(runtime, "threads", threads)
        results.append(fp8.matmul(a, b.T, initial=initial))
    assert_within_bound(results[0], a, b.T, initial)
    assert_same_bytes(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("batch", [(2, 1), (3, 5)])
def test_batches_broadcast(batch):
    a = fp8.quantize(normal(*batch, 70, 40), "mxfp8")
    b = fp8.quantize(normal(5, 40, 67), fp8.Scheme("e5m2", (2, 16, 16)))
    assert_within_bound(fp8.matmul(a, b), a, b)


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp4", fp8.Scheme("e2m1fn", (1, 24), packed=True)], ids=str
)
@pytest.mark.parametrize("power", [0, -130, 70])
def test_packed_weights_are_widened_as_dequantize_does(scheme, power):
    w = fp8.quantize(normal(203, 552) * np.float32(2.0**power), scheme).T
    identity = np.eye(552, dtype=np.float32)
    assert np.array_equal(fp8.matmul(identity, w), fp8.dequantize(w))
    assert np.array_equal(fp8.matmul(w.T, identity), fp8.dequantize(w).T)
