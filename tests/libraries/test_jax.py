import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import fp8kit as fp8
from fp8kit._backends.libraries import adopt

from support import inputs, wide
from support.compare import assert_same_bytes

X = np.random.default_rng(0).standard_normal((70, 130)).astype(np.float32)
IN_JAX = [
    format for format in inputs.WITH_DTYPE if format.name != "float8_e5m3fnu" and format.bits != 6
]


@pytest.mark.parametrize("format", IN_JAX, ids=str)
def test_results_are_jax_arrays_with_numpys_bytes(format):
    dtype = getattr(jnp, format.name_in("jax"))
    x = jnp.asarray(X, jnp.bfloat16)
    q, expected = fp8.cast(x, dtype), fp8.cast(np.asarray(x), format)
    assert isinstance(q, jax.Array)
    assert q.dtype == dtype
    assert_same_bytes(q, expected)
    assert_same_bytes(fp8.cast(q, jnp.float32), expected.astype(np.float32))
    assert_same_bytes(fp8.round(x, format), expected.astype(x.dtype))
    with mlir.make_ir_context():
        assert str(mlir.dtype_to_ir_type(np.dtype(dtype))) == format.name_in("stablehlo")


@pytest.mark.parametrize("scheme", ["channel", "mxfp8", fp8.Scheme("e5m3fnu", (3, 3))])
def test_scaling(scheme):
    q, expected = fp8.quantize(jnp.asarray(X), scheme), fp8.quantize(X, scheme)
    assert isinstance(q.data, jax.Array)
    assert isinstance(q.scale, jax.Array)
    assert_same_bytes(q.data, expected.data)
    assert_same_bytes(fp8.dequantize(q.T), fp8.dequantize(expected).T)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float8_e5m2])
def test_traced_round_keeps_nan_in_a_format_without_one(dtype):
    x = np.array([np.nan, -np.nan, np.inf, -1.25], dtype)
    rounded = jax.jit(lambda x: fp8.round(x, "e2m1fn"))(x)
    assert_same_bytes(rounded, np.array([np.nan, np.nan, 6, -1], dtype))


def test_neither_input_nor_result_is_copied():
    x, _, library = adopt(jnp.asarray(X))
    assert library.host(x).ctypes.data == x.unsafe_buffer_pointer()
    allocated, memory = library.allocate(X.shape, "float32")
    assert library.publish(allocated, x).unsafe_buffer_pointer() == memory.ctypes.data


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: fp8.cast(x, "e5m3fnu"), r"JAX has no dtype.*encode\(\)"),
        (lambda x: fp8.cast(x, "e2m3fn"), "JAX has no dtype"),
        (lambda x: fp8.dequantize(fp8.quantize(x), dtype="float64"), "jax_enable_x64"),
        (lambda x: fp8.round(x, "e5m2", out=x + 1), "immutable"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(TypeError, match=cause):
        call(jnp.asarray(X))


def test_a_result_is_committed_only_if_its_input_is():
    x = jnp.asarray(X)
    assert not fp8.round(x, "e5m2").committed
    assert fp8.round(jax.device_put(x, jax.devices()[0]), "e5m2").committed


def test_no_seed_is_frozen_into_a_trace():
    constant = jnp.asarray(X)
    with pytest.raises(ValueError, match="pass seed"):
        jax.jit(lambda: fp8.round(constant, "e5m2", rounding="stochastic"))()


@pytest.mark.parametrize("name", ["bfloat16", "float32", "tf32", "binary12p7uf"])
def test_formats_of_more_than_8_bits_in_a_trace(name):
    x, options = wide.hard(fp8.Format.of(name), np.float32), {"rounding": "stochastic", "seed": 3}

    def every_verb(x):
        codes = fp8.encode(x, name, **options)
        cast = fp8.cast(x, "bfloat16" if name == "bfloat16" else "float16", **options)
        return codes, fp8.decode(codes, name), fp8.round(x, name, rounding="to_odd"), cast

    for run in every_verb, jax.jit(every_verb):
        for actual, expected in zip(run(jnp.asarray(x)), every_verb(x), strict=True):
            assert (isinstance(actual, jax.Array), actual.dtype) == (True, expected.dtype)
            assert_same_bytes(actual, expected, x)
