"""`pack`, `unpack`, `swizzle` and `unswizzle`, and `quantize` with given random bits."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit._backends import choose

from support import oracle
from support.compare import assert_same_bytes
from support.tensors import to_torch, to_words

X = np.random.default_rng(0).standard_normal((2, 130, 96), np.float32)


def in_torch(function, x, compiled=False):
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    result = run(to_torch(x, "cpu"))
    assert result.is_contiguous()
    return to_words(result).view(str(result.dtype).removeprefix("torch."))


WAYS = {
    "NumPy": lambda function, x: function(x),
    "torch": in_torch,
    "torch.compile": lambda function, x: in_torch(function, x, compiled=True),
    "JAX": lambda function, x: np.asarray(function(jnp.asarray(x))),
    "jax.jit": lambda function, x: np.asarray(jax.jit(function)(x)),
}
every_way = pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize(("block", "axis"), [((1, 32), -1), ((32, 1), 1)])
def test_packing_is_that_of_a_packed_scheme(block, axis, run):
    packed, apart = (
        fp8.quantize(X, fp8.Scheme("e2m1fn", block, packed=p)).data for p in (True, False)
    )
    codes = apart.view(np.uint8)
    assert_same_bytes(
        packed,
        codes.take(range(0, X.shape[axis], 2), axis)
        + 16 * codes.take(range(1, X.shape[axis], 2), axis),
    )
    assert_same_bytes(run(lambda x: fp8.pack(x, axis=axis), codes), packed)
    assert_same_bytes(run(lambda x: fp8.unpack(x, axis=axis), packed), codes)


def test_types_of_four_bits():
    values = fp8.cast(X[0, :2], "e2m1fn")
    packed = fp8.pack(values)
    assert_same_bytes(fp8.pack(values.T[::-1].T[:, ::-1]), packed)
    assert_same_bytes(fp8.pack(jnp.asarray(values)), packed)
    assert_same_bytes(fp8.unpack(torch.from_numpy(packed).view(torch.float4_e2m1fn_x2)), values)


@every_way
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "tile"])
def test_swizzling_is_torchaos(scheme, run):
    from torchao.prototype.mx_formats.utils import to_blocked

    scale = fp8.quantize(X, scheme).scale
    swizzled = run(lambda x: fp8.swizzle(x), scale)
    assert (swizzled.dtype, swizzled.shape) == (scale.dtype, (2, 256, -(-scale.shape[2] // 4) * 4))
    for ours, plain in zip(swizzled, scale.view(f"i{scale.itemsize}"), strict=True):
        assert_same_bytes(ours.ravel(), to_blocked(torch.from_numpy(plain)).numpy().ravel())
    shape = scale.shape
    assert_same_bytes(run(lambda x: fp8.unswizzle(x, shape), swizzled.ravel()), scale)


def test_empty_arrays():
    assert fp8.unpack(fp8.pack(np.empty((3, 0), "u1"))).shape == (3, 0)
    for shape in (0, 3), (3, 0):
        assert fp8.unswizzle(fp8.swizzle(np.empty(shape, "u1")), shape).shape == shape


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp8.pack([1, 2, 3]), "axis -1 has 3"),
        (lambda: fp8.pack([1, 16]), "packed already"),
        (lambda: fp8.pack(torch.tensor([1, 16], dtype=torch.uint8)), "packed already"),
        (lambda: fp8.pack([1.0, 2.0]), "got float64"),
        (lambda: fp8.pack(np.ones(2, ml_dtypes.float6_e2m3fn)), "at most 4 bits"),
        (lambda: fp8.unpack([1], axis=1), "no axis 1"),
        (lambda: fp8.unpack(np.ones(2, ml_dtypes.float4_e2m1fn)), "must be uint8"),
        (lambda: fp8.swizzle([1, 2]), "two axes"),
        (lambda: fp8.unswizzle(np.ones((3, 2)), (3, 2)), r"swizzled into \(128, 4\)"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize("backend", [None, "portable", "triton"])
@pytest.mark.parametrize(
    "scheme", ["channel", "nvfp4", fp8.Scheme("e2m1fn", (2, 1), packed=True)], ids=str
)
def test_quantize_takes_the_bits_that_a_seed_would_give(scheme, backend, monkeypatch):
    x, bits = X[0, :6, :32], oracle.random_bits(5, 0, (6, 32))
    expected = fp8.quantize(x, scheme, rounding="stochastic", seed=5).data

    def data(x, bits):
        return fp8.quantize(x, scheme, rounding="stochastic", random_bits=bits).data

    if backend is None:
        assert_same_bytes(data(x, bits), expected)
        assert_same_bytes(jax.jit(data)(x, bits), expected)
        data = torch.compile(data, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(choose, "forced", backend)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    assert_same_bytes(to_words(data(to_torch(x, device), to_torch(bits, device))), expected)
