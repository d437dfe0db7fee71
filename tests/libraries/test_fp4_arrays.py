"""Packed arrays with tensor scales in torch and JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fp8kit as fp8

from support import fp4
from support.tensors import to_torch, to_words
from support.training import assert_same, normal


@pytest.mark.parametrize("scheme", [*fp4.UNSEARCHED[:4], fp4.SEARCHED[0]], ids=str)
def test_eager_arrays_have_numpys_bytes(scheme):
    fp4.assert_same_as_native(scheme, lambda x: to_torch(x, "cpu"), to_words)
    fp4.assert_same_as_native(scheme, jnp.asarray, np.asarray)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_under_jit(scheme):
    x = fp4.hard()
    q, expected = jax.jit(lambda x: fp8.quantize(x, scheme))(x), fp8.quantize(x, scheme)
    assert np.array_equal(q.data, expected.data)
    np.testing.assert_array_equal(
        jax.jit(fp8.dequantize)(q[:, 32:].to("cpu")), fp8.dequantize(expected)[:, 32:]
    )
    with pytest.raises(ValueError, match="eager arrays on the CPU"):
        jax.jit(lambda x: fp8.quantize(x, fp4.SEARCHED[0]))(x)


@pytest.mark.parametrize("scheme", [fp4.NVFP4, fp4.MXFP4, fp4.SEARCHED[0]], ids=str)
def test_under_torch_compile(scheme):
    def work(x, w):
        q = fp8.quantize(w, scheme)
        return fp8.dequantize(q), fp8.matmul(x, q.T), q.data

    x, w = normal(3, 64), normal(8, 64, seed=1)
    torch.compiler.reset()
    assert_same(torch.compile(work, backend="aot_eager", fullgraph=True)(x, w), work(x, w))


@pytest.mark.parametrize("imports", ["fp8kit, torch", "torch, fp8kit"])
def test_torch_loads_one_by_default(imports, tmp_path):
    saved = [fp8.quantize(normal(4, 32), scheme) for scheme in ("nvfp4", "channel")]
    torch.save([saved, [*map(fp8.dequantize, saved)]], path := tmp_path / "saved.pt")
    check = "all(map(torch.equal, map(fp8kit.dequantize, saved), values))"
    program = f"import {imports}; saved, values = torch.load({str(path)!r}); assert {check}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_part_moves():
    q = fp8.quantize(normal(4, 32), "nvfp4").to("meta")
    assert {x.device.type for x in (q.data, q.scale, q.tensor_scale)} == {"meta"}


def test_an_audit_takes_packed_operands():
    a, b = fp8.quantize(normal(16, 64), "nvfp4"), fp8.quantize(normal(16, 64, seed=1), "mxfp4").T
    product = fp8.dequantize(a) @ fp8.dequantize(b)
    assert fp8.testing.audit_matmul(a, b, product).ok
    assert not fp8.testing.audit_matmul(a, b, product * 1.01).ok


@pytest.mark.parametrize("wrap", [bool, np.array, torch.tensor, jnp.asarray])
def test_a_boolean_is_no_row_number(wrap):
    with pytest.raises(IndexError, match="takes integers, slices"):
        fp8.quantize(normal(4, 32), "nvfp4")[wrap(True)]


def test_a_stack_of_tensor_scales_names_the_way_out():
    x = np.random.default_rng(0).standard_normal((2, 4, 32), np.float32)
    stack = jax.vmap(lambda x: fp8.quantize(x, "nvfp4"))(x)
    with pytest.raises(ValueError, match=r"use it under jax\.vmap"):
        fp8.dequantize(stack)
    expected = fp8.dequantize(fp8.quantize(x[1], "nvfp4"))
    np.testing.assert_array_equal(jax.vmap(fp8.dequantize)(stack)[1], expected)
