import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fp8kit as fp8

from support.compare import assert_same_bytes
from support.products import assert_within_bound

X, W = np.random.default_rng(0).standard_normal((2, 150, 256), np.float32)


@pytest.mark.parametrize(("move", "kind"), [(torch.tensor, torch.Tensor), (jnp.array, jax.Array)])
@pytest.mark.parametrize("rows", [1, 150])
def test_other_libraries(move, kind, rows):
    a, b = fp8.quantize(X[:rows], "tile"), fp8.quantize(W, "mxfp8").T
    theirs = fp8.quantize(move(X[:rows]), "tile"), fp8.quantize(move(W), "mxfp8").T
    product = fp8.matmul(*theirs, initial=move(W[:, 0]))
    assert isinstance(product, kind)
    assert_within_bound(np.asarray(product), a, b, W[:, 0])
    options = {"accumulator": "ada", "promote_every": 32}
    assert_same_bytes(fp8.matmul(*theirs, **options), fp8.matmul(a, b, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8])
def test_torch_types(dtype):
    x, w = (torch.tensor(X * 9).to(dtype)).reshape(3, 50, 256), torch.tensor(W).T
    assert_within_bound(fp8.matmul(x, w).numpy(), x.float().numpy(), W.T)
    assert torch.equal(fp8.matmul(x, w, dtype=torch.bfloat16), fp8.matmul(x, w).bfloat16())


@pytest.mark.parametrize("accumulator", ["float32", "hopper"])
def test_a_bias_is_added_after_the_scales_and_before_the_rounding(accumulator):
    a, b, bias = fp8.quantize(X), fp8.quantize(W).T, W[:, 0] * 100
    plain = fp8.matmul(a, b, accumulator=accumulator)
    actual = fp8.matmul(a, b, accumulator=accumulator, bias=bias, dtype="float16")
    assert_same_bytes(actual, (plain + bias.astype(np.float32)).astype(np.float16))


def test_the_operator_points_to_the_function():
    w = fp8.quantize(W)
    for a, b in [(X, w.T), (w, X.T)]:
        with pytest.raises(TypeError, match=r"use fp8kit\.matmul"):
            a @ b


def test_torchs_settings_do_not_lower_the_precision():
    x, w = torch.tensor(X), torch.tensor(W).T
    with torch.autocast("cpu"):
        assert_within_bound(fp8.matmul(x, w).numpy(), X, W.T)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_within_bound(fp8.matmul(x, w).numpy(), X, W.T)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_gradient_is_never_dropped():
    product = fp8.matmul(torch.ones(2, 3, requires_grad=True), torch.ones(3))
    with pytest.raises(RuntimeError, match="matmul has no gradient"):
        product.sum().backward()


@pytest.mark.parametrize("rows", [1, 100])
def test_codes_that_are_too_wide(rows):
    w = fp8.ScaledArray(np.full((64, 128), 16, "u1"), np.float32(1), fp8.Scheme("e2m1fn"))
    with pytest.raises(ValueError, match="have 4 bits"):
        fp8.matmul(np.ones((rows, 64)), w)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "cause"),
    [
        (X, W, {}, ValueError, r"K is 256 in a and 150 in b.*pass w\.T"),
        (X, 2.0, {}, ValueError, "at least one axis"),
        (np.ones((2, 1, 1)), np.ones((3, 1, 1)), {}, ValueError, "batch axes"),
        (X, torch.tensor(W).T, {}, TypeError, "one array library; got NumPy and torch"),
        (X, W.T.astype("u1"), {}, TypeError, "b holds uint8"),
        (X * 1j, W.T, {}, TypeError, "complex64"),
        (X, W.T, {"initial": np.ones(3)}, ValueError, r"initial has shape \(3,\)"),
        (X, W.T, {"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        (X, W.T, {"accumulator": "h100"}, ValueError, "'float32', 'native', 'hopper', 'ada'"),
        (X, W.T, {"accumulator": "ada"}, TypeError, "a holds float32"),
        (X, W.T, {"promote_every": 128}, ValueError, "needs an emulated tensor core"),
        (X, W.T, {"dtype": "int32"}, ValueError, "dtype must be one of"),
        (torch.ones(2, device="meta"),) * 2
        + ({"accumulator": "ada"}, ValueError, "a is a meta array"),
    ],
)
def test_bad_arguments(a, b, options, error, cause):
    with pytest.raises(error, match=cause):
        fp8.matmul(a, b, **options)
