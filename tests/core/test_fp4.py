"""Packing, tensor scales and searched scales, against the reference."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import ScaledArray, Scheme

from support import fp4
from support.compare import assert_same_bytes
from support.fp4 import MXFP4, NVFP4

_EXPECTED = {}


def assert_as_the_reference(x, scheme, **options):
    key = x.tobytes(), x.dtype, scheme, str(options)
    if key not in _EXPECTED:  # the same for every instruction set
        _EXPECTED[key] = fp4.by_reference(
            x, scheme, options.get("importance"), options.get("tensor_scale")
        )
    codes, scales, whole, values = _EXPECTED[key]
    q = fp8.quantize(x, scheme, **options)
    assert q.shape == x.shape
    assert (q.tensor_scale if whole is None else float(q.tensor_scale)) == whole
    np.testing.assert_array_equal(q.scale.astype(float), scales)
    assert_same_bytes(fp4.unpacked(q), codes, x)
    assert_same_bytes(fp8.dequantize(q), values, x)


@pytest.mark.parametrize("size", [1, 1e-33, 3e38])
@pytest.mark.parametrize("scheme", fp4.UNSEARCHED, ids=str)
def test_the_references_bytes(scheme, size, isa):
    assert_as_the_reference(fp4.hard(size=size), scheme)


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=str)
def test_long_runs_and_other_layouts(scheme, isa):
    x = np.random.default_rng(0).standard_normal((3, 1536)).astype(ml_dtypes.bfloat16)
    assert_as_the_reference(x, scheme)
    assert_as_the_reference(np.asfortranarray(x), scheme)
    large = np.tile(x, (40, 3))  # several tiles and threads
    expected = np.tile(fp8.dequantize(fp8.quantize(x, scheme)), (40, 3))
    for each in (large, large.T.copy().T, large.astype(">f8")):
        assert_same_bytes(fp8.dequantize(fp8.quantize(each, scheme)), expected)
    assert_same_bytes(fp8.dequantize(fp8.quantize(large, scheme).T), expected.T)


@pytest.mark.parametrize("whole", [2.0**-140, 2.0**-9, 3e38])
def test_a_given_tensor_scale(whole, isa):
    assert_as_the_reference(fp4.hard(), NVFP4, tensor_scale=float(np.float32(whole)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("scheme", fp4.SEARCHED, ids=str)
def test_search(scheme, weighted, isa):
    x = fp4.hard((7, 136), size=1e30 if weighted else 1)
    importance = np.random.default_rng(1).random(136, np.float32) ** 4 if weighted else None
    assert_as_the_reference(x, scheme, importance=importance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("scheme", [NVFP4, MXFP4, Scheme.of("mxfp8", format="e5m2")], ids=str)
def test_the_quick_search_gives_the_same_scales(scheme, dtype, isa):
    """An importance of 1 changes no error, and is never screened. Short blocks make close races."""
    rng, scheme = np.random.default_rng(0), replace(scheme, scale_rule="search")
    x = rng.standard_normal((6, 64, 256)) * 2.0 ** rng.integers(-12, 4, (6, 64, 1))
    x[1:4] *= rng.random((3, 64, 256)) < 0.1
    x[4] = fp8.dequantize(fp8.quantize(x[4], scheme))
    x[5] = rng.integers(-3, 4, (64, 256)) * 0.75
    x[0, 0, :3], x[0, 1, 40] = np.inf, np.nan
    x = x.astype(dtype)
    expected = fp8.quantize(x, scheme, importance=np.ones(256, np.float32))
    assert_same_bytes(fp8.quantize(x, scheme).scale, expected.scale)


@pytest.mark.parametrize("scheme", fp4.SEARCHED, ids=str)
def test_search_is_never_worse(scheme):
    rng = np.random.default_rng(0)
    x, importance = rng.standard_t(4, (60, 400)).astype(np.float32), rng.random((60, 400)) ** 4
    best = fp8.quantize(x, scheme, importance=importance)
    usual = replace(scheme, scale_rule="nearest" if scheme.tensor_scale else "ceil")
    plain = fp8.quantize(x, usual, tensor_scale=best.tensor_scale)
    errors = [(fp8.dequantize(q).astype(float) - x) ** 2 * importance for q in (best, plain)]
    assert all(
        errors[0][p].sum() <= errors[1][p].sum() * 1.0001 for _, p in fp4.blocks_of(x, scheme)
    )
    assert errors[0].sum() < 0.98 * errors[1].sum()


@pytest.mark.parametrize("scheme", fp4.UNSEARCHED, ids=str)
def test_the_portable_back_end(scheme, monkeypatch):
    monkeypatch.setattr("fp8kit._backends.choose.forced", "portable")
    fp4.assert_same_as_native(scheme, np.asarray, np.asarray)


def test_sizes_and_the_unpacked_form():
    x = np.ones((64, 1024), np.float32)
    assert (fp8.quantize(x, "nvfp4").nbytes - 4) * 8 / x.size == 4.5
    assert fp8.quantize(x, "mxfp4").nbytes * 8 / x.size == 4.25
    assert fp8.quantize(x, Scheme.of("mxfp8", format="e2m1fn")).data.shape == x.shape
    assert fp8.quantize([[0.5, 6.0]], "mxfp4").data.tolist() == [[0x71]]
    assert fp8.dequantize(fp8.quantize(np.ones((0, 32)), "nvfp4")).shape == (0, 32)


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4, fp4.UNSEARCHED[3], fp4.UNSEARCHED[5]], ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(1, 1664), (3, 128), (2, 100), (20, 896), (70, 64)])
def test_products(scheme, rows, depth, isa):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, depth), np.float32)
    w = rng.standard_normal((42, depth)) * 2.0 ** rng.integers(-3, 3, (42, depth // 4)).repeat(4, 1)
    q, bias = fp8.quantize(w, scheme), rng.standard_normal(42)
    for left in (x, fp8.quantize(x, MXFP4)):
        a = (fp8.dequantize(left) if left is not x else x).astype(float)
        b = fp8.dequantize(q).astype(float).T
        bound = (depth + 9) * 2.0**-24 * (abs(a) @ abs(b) + abs(bias))
        assert (abs(fp8.matmul(left, q.T, initial=bias) - (a @ b + bias)) <= bound).all()


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=str)
@pytest.mark.parametrize("size", [1e-35, 1, 1e30])
def test_a_product_spreads_nan_and_takes_any_scale(scheme, size, isa):
    w = np.full((3, 128), 3 * size, np.float32)
    w[1, 70] = np.inf
    q = fp8.quantize(w, scheme)
    expected = fp8.dequantize(q).astype(float).sum(1)
    np.testing.assert_allclose(fp8.matmul(np.ones(128, np.float32), q.T), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("scheme", "index"),
    [
        (NVFP4, np.s_[1:3]),
        (NVFP4, np.s_[-1]),
        (NVFP4, np.s_[..., 16:48]),
        (NVFP4, np.s_[::-2, 3, 64:]),
        (MXFP4, np.s_[:, :, 32:32]),
        (Scheme(block=(2, 32)), np.s_[0, 2:, 64:]),
        (Scheme.of("tensor"), np.s_[1, 1:4, 5]),
        (Scheme.of("channel"), np.s_[:, 2, 5:9]),
        (fp4.UNSEARCHED[5], np.s_[0, :, 2:8]),
    ],
    ids=str,
)
def test_slices_are_views_with_the_same_values(scheme, index):
    q = fp8.quantize(np.random.default_rng(0).standard_normal((4, 5, 70)), scheme)
    part = pickle.loads(pickle.dumps(q[index]))  # which checks that it fits its scheme
    assert_same_bytes(fp8.dequantize(part), fp8.dequantize(q)[index])
    assert not part.data.size or np.shares_memory(q[index].data, q.data)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (np.s_[:, 8:], "multiples of 16"),
        (np.s_[:, :24], "multiples of 16"),
        (np.s_[:, ::2], "no step"),
        (np.s_[:, 0], "cuts a block"),
        (np.s_[4], "out of range"),
        (np.s_[0, :, :], "too many"),
        ([0, 1], "integers, slices"),
        (None, "integers, slices"),
    ],
)
def test_other_indices_raise(index, cause):
    with pytest.raises(IndexError, match=cause):
        fp8.quantize(np.ones((4, 64)), "nvfp4")[index]


X = np.ones((2, 32), np.float32)
Q = fp8.quantize(X, "nvfp4")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp8.quantize(X[:, :31], "mxfp4"), "31 is odd: pad the array, or .*packed=False"),
        (lambda: Scheme("e4m3fn", (1, 32), packed=True), "at most 4 bits"),
        (lambda: Scheme("e2m1fn", (16, 16), packed=True), "along one axis"),
        (lambda: Scheme("e2m1fn", (1, 3), packed=True), "even length"),
        (lambda: Scheme(tensor_scale=True), "for e4m3fn scales"),
        (lambda: Scheme(scale_rule="nearest"), "for e4m3fn scales"),
        (lambda: fp8.quantize(X, "mxfp4", tensor_scale=1), "has no tensor_scale"),
        (lambda: fp8.quantize(X, "nvfp4", tensor_scale=0), "positive and finite"),
        (lambda: fp8.quantize(X, "nvfp4", scale=1), "needs their `tensor_scale`"),
        (lambda: fp8.quantize(X, "nvfp4", importance=X), "needs scale_rule='search'"),
        (lambda: fp8.quantize(X, fp4.SEARCHED[0], importance=-X), "not negative"),
        (lambda: fp8.quantize(X, fp4.SEARCHED[0], importance=X.T), "does not broadcast"),
        (lambda: ScaledArray(Q.data, Q.scale, "nvfp4"), "needs a tensor_scale"),
        (lambda: Q.to("cuda"), "on the CPU alone"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
