"""What the verbs accept, what they return, and how they refuse."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import ScaledArray, Scheme

from support.compare import assert_same_bytes

X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(4, 6)
Q = X.astype(ml_dtypes.float8_e4m3fn)
BITS = np.zeros(X.shape, np.uint16)
STOCHASTIC = {"rounding": "stochastic"}


def test_result_types():
    assert fp8.cast(X, ml_dtypes.float8_e5m2).dtype == ml_dtypes.float8_e5m2
    assert fp8.cast(Q, np.float16).dtype == np.float16
    assert fp8.cast(Q, "bfloat16").dtype == ml_dtypes.bfloat16
    assert fp8.cast(0.3, "e4m3fn").shape == ()
    assert fp8.round([1, 17], "e4m3fn").dtype == fp8.round([True], "e4m3fn").dtype == np.float32
    assert fp8.round(X.astype(">f8"), "e4m3fn").dtype == np.float64
    assert fp8.decode(0x38, "e4m3fn") == 1
    assert_same_bytes(fp8.decode(Q, "e4m3fn"), Q.astype(np.float32))
    assert fp8.quantize(X, Scheme("binary8p4se")).data.dtype == np.uint8


def test_rounding_an_array_of_a_format_keeps_its_dtype():
    x = np.float32([0.625, 14, 16, np.inf]).astype(ml_dtypes.float8_e5m2)
    assert fp8.round(x, "e3m4", overflow="saturate").tolist() == [0.625, 14, 14, 14]
    assert fp8.round(x, "e3m4").tolist() == [0.625, 14, np.inf, np.inf]
    assert fp8.round(x, "e2m1fn").tolist() == [0.5, 6, 6, 6]
    assert fp8.round(x, "e2m1fn").dtype == x.dtype
    six = np.float32([6]).astype(ml_dtypes.float4_e2m1fn)  # a type that has no Inf to give
    assert fp8.round(six, fp8.Format(2, 1, bias=1)).tolist() == [3]


@pytest.mark.parametrize(
    "call",
    [
        lambda **out: fp8.cast(X, "e5m2", **out),
        lambda **out: fp8.cast(Q, "float64", **out),
        lambda **out: fp8.round(X, "e5m2", **out),
        lambda **out: fp8.round(Q, "e5m2", **out),
        lambda **out: fp8.encode(X, "e5m2", **out),
        lambda **out: fp8.decode(Q, "e4m3fn", **out),
        lambda **out: fp8.dequantize(fp8.quantize(X), dtype="float16", **out),
    ],
)
def test_out_is_filled_and_returned(call):
    expected = call()
    out = np.zeros_like(expected)
    assert call(out=out) is out
    assert_same_bytes(out, expected)


def test_no_seed_gives_fresh_bits():
    x = np.full(256, 1.06)
    assert (fp8.encode(x, "e4m3fn", **STOCHASTIC) != fp8.encode(x, "e4m3fn", **STOCHASTIC)).any()


def test_inputs_are_not_copied():
    x = np.zeros((2000, 2000), np.float32)
    for view in (x, x.T, x.view(">f4")):
        tracemalloc.start()
        fp8.quantize(view, "tile")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.1 * x.size


@pytest.mark.parametrize(
    ("shape", "preset", "scale_shape"),
    [
        ((0, 5), "channel", (0, 1)),
        ((5, 0), "channel", (5, 1)),
        ((5, 0), "tile", (5, 0)),
        ((0,), "tensor", (1,)),
        ((), "block", ()),
        ((300,), "block", (3,)),
        ((2, 130, 5), "block", (2, 2, 1)),
    ],
)
def test_scale_shapes(shape, preset, scale_shape):
    q = fp8.quantize(np.zeros(shape), preset)
    assert_same_bytes(q.scale, np.ones(scale_shape, np.float32))
    assert fp8.dequantize(q).shape == q.shape == shape


def test_schemes_that_mean_the_same_are_equal():
    q = fp8.quantize(np.ones((2, 3, 4)), "tile")
    assert len({q.scheme, q.T.T.scheme, Scheme(block=[128])}) == 1
    assert len({Scheme(), Scheme(block=(1,)), Scheme(block=(-1,)), Scheme(block=(-1, 1))}) == 4


def test_a_lone_scale_needs_no_axes():
    assert_same_bytes(fp8.dequantize(ScaledArray(Q, np.float32(2), "tensor")), Q.astype("f4") * 2)


def test_transposes_are_views():
    q = fp8.quantize(np.random.default_rng(0).standard_normal((2, 3, 70)), "mxfp8")
    assert (q.T.scheme.block, q.mT.scheme.block) == ((32, 1, 1), (1, 32, 1))
    assert np.shares_memory(q.T.data, q.data)
    assert_same_bytes(fp8.dequantize(q.mT), fp8.dequantize(q).mT)
    assert q.nbytes == 2 * 3 * (70 + 3)


@pytest.mark.parametrize(
    "scheme", ["mxfp8", Scheme(fp8.Format(3, 4, bias=5), (2, -1), scale_format="bfloat16")]
)
def test_scaled_arrays_pickle(scheme):
    q = fp8.quantize(X, scheme).T
    stored = pickle.dumps(q)
    copy = pickle.loads(stored)
    assert b"fp8kit._" not in stored
    assert (copy.scheme, copy.data.dtype, copy.scale.dtype) == (
        q.scheme,
        q.data.dtype,
        q.scale.dtype,
    )
    assert_same_bytes(fp8.dequantize(copy), fp8.dequantize(q))
    assert eval(repr(q.scheme), vars(fp8)) == q.scheme


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: fp8.cast(X, "e9x9"), ValueError, "unknown format 'e9x9'"),
        (lambda: fp8.cast(X, 8), TypeError, "expected a Format"),
        (lambda: fp8.cast(X, "int8"), ValueError, "'float16', 'bfloat16'"),
        (lambda: fp8.cast(X, "float64"), TypeError, "holds float32"),
        (lambda: fp8.cast(Q.view("u1"), "float32"), TypeError, "looks like codes"),
        (lambda: fp8.cast(Q, "float64", overflow="saturate"), ValueError, "no option but out"),
        (lambda: fp8.cast(X + 1j, "e5m2"), TypeError, "complex64"),
        (lambda: fp8.cast([None], "e5m2"), TypeError, "object"),
        (lambda: fp8.cast(["1"], "e5m2"), TypeError, "str"),
        (lambda: fp8.cast(np.ma.masked_less(X, 0), "e5m2"), TypeError, "mask"),
        (lambda: fp8.cast(X, "e5m2", rounding="up"), ValueError, "'nearest_even'.*got 'up'"),
        (lambda: fp8.cast(X, "e5m2", overflow=True), ValueError, "'saturate'.*got True"),
        (lambda: fp8.cast(X, "e5m2", seed=0), ValueError, "`seed` needs `rounding='stochastic'`"),
        (lambda: fp8.cast(X, "e5m2", offset=1), ValueError, "`offset` needs"),
        (lambda: fp8.cast(X, "e5m2", random_bits=BITS), ValueError, "`random_bits` needs"),
        (lambda: fp8.cast(X, "e5m2", **STOCHASTIC, seed=-1), ValueError, "`seed` must lie"),
        (lambda: fp8.cast(X, "e5m2", **STOCHASTIC, seed=0.5), TypeError, "seed must be an int"),
        (lambda: fp8.cast(X, "e5m2", **STOCHASTIC, offset=2**64), ValueError, "`offset` must lie"),
        (lambda: fp8.cast(X, "e5m2", **STOCHASTIC, random_bits=X), TypeError, "uint16"),
        (lambda: fp8.cast(X, "e5m2", **STOCHASTIC, random_bits=BITS.T), ValueError, "shape"),
        (
            lambda: fp8.cast(X, "e5m2", **STOCHASTIC, random_bits=BITS, seed=1),
            ValueError,
            "no seed",
        ),
        (lambda: fp8.cast(X, "e5m2", out=Q.copy()), TypeError, "dtype float8_e5m2"),
        (lambda: fp8.cast(X, "e4m3fn", out=Q[:2].copy()), ValueError, r"shape \(4, 6\)"),
        (lambda: fp8.round(X, "e5m2", out=X), ValueError, "overlaps"),
        (lambda: fp8.round(X[1:], "e5m2", out=X[:-1]), ValueError, "overlaps"),
        (lambda: fp8.round(X, "e5m2", out=X.copy("F")), ValueError, "C-contiguous"),
        (lambda: fp8.round(X, "e5m2", out=X.astype(">f4")), ValueError, "byte order"),
        (lambda: fp8.round(X, "e5m2", out=np.broadcast_to(X, X.shape)), ValueError, "read-only"),
        (lambda: fp8.round([1.0], "e5m2", out=[0.0]), TypeError, "NumPy array"),
        (lambda: fp8.decode(X, "e5m2"), TypeError, "must be uint8"),
        (lambda: fp8.decode(Q, "e5m2"), TypeError, "float8_e4m3fn"),
        (lambda: fp8.decode([256], "e5m2"), ValueError, "0..255"),
        (lambda: fp8.decode([1], "e5m2", dtype="int8"), ValueError, "dtype must be one of"),
        (lambda: fp8.quantize(X, "e5m2"), ValueError, r"Scheme.of\('channel', format='e5m2'\)"),
        (lambda: fp8.quantize(X, fp8.formats()[0]), ValueError, "is a format"),
        (lambda: fp8.quantize(X, "rows"), ValueError, "'tensor', 'channel'"),
        (lambda: fp8.quantize(X, scale=0), ValueError, "positive and finite"),
        (lambda: fp8.quantize(X, scale=[[1], [-1], [1], [1]]), ValueError, "positive and finite"),
        (lambda: fp8.quantize(X, scale=np.nan), ValueError, "positive and finite"),
        (lambda: fp8.quantize(X, scale=np.ones(4)), ValueError, r"broadcast.*\(4, 1\)"),
        (lambda: fp8.quantize(X, "mxfp8", scale=np.uint8(127)), TypeError, "looks like codes"),
        (lambda: Scheme(block=()), TypeError, "None or a tuple"),
        (lambda: fp8.dequantize(Q), TypeError, "takes a ScaledArray"),
        (lambda: fp8.cast(fp8.quantize(X), "float32"), TypeError, "dequantize"),
        (lambda: X * fp8.quantize(X), TypeError, "unsupported operand"),
        (lambda: fp8.quantize(X[0]).mT, ValueError, "two axes"),
        (lambda: ScaledArray(Q, X[:, 0], "channel"), ValueError, r"scale of shape \(4, 1\)"),
        (lambda: ScaledArray(X, X[:, :1], "channel"), TypeError, "data holds float8_e4m3fn"),
        (lambda: ScaledArray(Q, np.ones((4, 1)), "channel"), TypeError, "scale holds float32"),
        (lambda: Scheme("channel"), ValueError, r"Scheme.of\('channel'\)"),
        (lambda: Scheme(block=32), TypeError, "tuple"),
        (lambda: Scheme(block=(0, 32)), ValueError, "positive"),
        (lambda: Scheme(scale_format="e5m2"), ValueError, "'e8m0fnu'"),
        (lambda: Scheme(scale_rule="floor"), ValueError, "for e8m0fnu"),
        (lambda: fp8.set_num_threads(0), ValueError, "from 1 to"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
