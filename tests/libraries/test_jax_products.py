"""FP8 products in JAX, against float64, the torch layer and the text of the program."""

import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit as fp8
import fp8kit.torch
from fp8kit.jax import dot_general
from fp8kit.jax._operands import both_ways

PRESETS = ["current", "rowwise", "blockwise", "mxfp8"]
MATRICES = ((1,), (0,)), ((), ())


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def dots(text):
    """The element types of the operands of each `dot_general` that sums over an axis."""
    lines = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("precision = [HIGHEST, HIGHEST]" in x and x.endswith("f32>") for x in lines)
    return [re.findall(r"(b?f\d\w+)>", line)[:2] for line in lines if "dims = [] x []" not in line]


@pytest.mark.parametrize(
    ("a", "b", "left", "right", "types"),
    [
        ((5, 70), (70, 9), fp8.Scheme("e5m2"), fp8.Scheme("e4m3fn"), ["f8E5M2", "f8E4M3FN"]),
        (
            (70,),
            (2, 70, 9),
            fp8.Scheme("e4m3fnuz"),
            fp8.Scheme("e4m3fnuz", (-1, 4)),
            ["f8E4M3FNUZ"] * 2,
        ),
        ((3, 5, 300), (300, 130), "tile", "block", ["f8E4M3FN"] * 2),
        ((3, 1, 5, 300), (2, 300, 9), "mxfp8", "block", ["f8E4M3FN"] * 2),
        ((5, 70), (70,), "channel", "mxfp8", ["f8E4M3FN"] * 2),
        ((5, 70), (70, 9), "channel", "channel", ["f32"] * 2),
        ((5, 64), (64, 9), "nvfp4", "tensor", ["f32"] * 2),
    ],
)
def test_native_multiplies_the_fp8_types(a, b, left, right, types):
    x, y = fp8.quantize(jnp.array(normal(*a)), left), fp8.quantize(jnp.array(normal(*b)), right)
    product = jax.jit(lambda x, y: fp8.matmul(x, y, accumulator="native"))
    assert dots(product.lower(x, y).as_text()) == [types]
    exact = np.matmul(*(np.asarray(fp8.dequantize(each), float) for each in (x, y)))
    np.testing.assert_allclose(product(x, y), exact, atol=1e-4, strict=False)


def step(recipe, x, w, gradient):
    y, backward = jax.vjp(lambda x, w: dot_general(recipe)(x, w, MATRICES), x, w)
    return y, *backward(gradient)


@pytest.mark.parametrize(
    "recipe",
    [
        *PRESETS,
        fp8.Recipe(None, "nvfp4", None),
        fp8.Recipe.of("nvfp4", gradient_rounding="nearest_even"),
        fp8.Recipe.of("rowwise", input_rounding="toward_zero"),
    ],
    ids=str,
)
def test_a_step_equals_the_torch_layers(recipe):
    given = normal(40, 160), normal(160, 130), normal(40, 130)
    x, w, gradient = (torch.tensor(each, requires_grad=True) for each in given)
    (y := fp8kit.torch.matmul(x, w, recipe)).backward(gradient)
    traced = jax.jit(lambda *arrays: step(recipe, *arrays))
    for ours, theirs in zip(traced(*given), (y.detach(), x.grad, w.grad), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if recipe in PRESETS:
        text = traced.lower(*given).as_text()
        assert [[name[:2] for name in pair] for pair in dots(text)] == [["f8", "f8"]] * 3
        assert len(text.splitlines()) < 1000


@pytest.mark.parametrize(
    "format", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "f8E4M3", "e3m4"]
)
@pytest.mark.parametrize("preset", ["channel", "mxfp8"])
def test_convert_gives_the_contracts_bytes_for_all_16_bit_inputs(preset, format):
    scheme, words = fp8.Scheme.of(preset, format=format), np.arange(2**16, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        x = np.concatenate([words.view(t).astype("f4") for t in (np.float16, ml_dtypes.bfloat16)])
    x[np.abs(x) < 2.0**-126] *= 0  # XLA takes these as zero
    # The format's max gives each row a scale of 1, unless the value beside it is larger.
    x = np.stack([x, np.full_like(x, scheme.format.max)], 1)
    found, wanted = (
        jax.jit(lambda x: both_ways(x, scheme, "nearest_even")[0])(x),
        fp8.quantize(x, scheme),
    )
    np.testing.assert_array_equal(np.asarray(found.data).view("u1"), wanted.data.view("u1"))
    np.testing.assert_array_equal(found.scale, wanted.scale.astype("f4"))


def test_any_dimension_numbers_types_and_vmap():
    a, b = normal(6, 2, 5, 7), normal(7, 3, 6, 2)
    numbers = ((3, 0), (0, 2)), ((1,), (3,))
    exact = jax.lax.dot_general(a, b, numbers)
    for recipe in ("blockwise", fp8.Recipe.of("current", weight_rounding="stochastic")):
        product = jax.jit(lambda a, b, recipe=recipe: dot_general(recipe)(a, b, numbers))
        assert 0.01 < jnp.linalg.norm(product(a, b) - exact) / jnp.linalg.norm(exact) < 0.08
    np.testing.assert_allclose(
        jax.vmap(product, (0, None))(np.stack([a, 3 * a]), b)[1], product(3 * a, b), atol=1e-4
    )
    narrow = [jnp.asarray(x, jnp.bfloat16) for x in (normal(4, 8), normal(8, 2), normal(4, 2))]
    assert [x.dtype for x in step("current", *narrow)] == [jnp.bfloat16] * 3
    with pytest.raises(ValueError, match="keeps no history"):
        dot_general("delayed")


SHARDED = """
import jax, numpy as np, fp8kit.jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
x, w = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
for recipe in ("current", "blockwise"):
    dot = fp8kit.jax.dot_general(recipe)
    step = jax.jit(jax.grad(lambda x, w: (dot(x, w, (((1,), (0,)), ((), ()))) * x).sum(), (0, 1)))
    specs = P("data", "model"), P("model")
    split = step(*(jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((x, w), specs)))
    assert len(split[0].sharding.device_set) == 4
    np.testing.assert_allclose(split, step(x, w), atol=1e-3)
"""


@pytest.mark.heavy
def test_sharded_over_four_devices():
    devices = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | devices, check=True)


BY_HAND = """
import jax, numpy as np, fp8kit.jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
def gradients(product, *operands):
    return jax.jit(jax.grad(lambda x, w: (product(x, w) ** 2).sum(), (0, 1)))(*operands)
def dot(x, w, **options):
    return fp8kit.jax.dot_general("mxfp8")(x, w, (((1,), (0,)), ((), ())), **options)
wanted = gradients(dot, x, w)
mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))
def split(*specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((x, w), specs)]
rows, depth = (P("data"), P()), (P(None, "data"), P("data"))
found = [gradients(dot, split(*rows)[0], w)]
with jax.set_mesh(mesh):
    assert jax.jit(dot)(*split(*rows)).sharding.spec[0] == "data"
    found.append(gradients(lambda x, w: dot(x, w, out_sharding=P()), *split(*depth)))
    found.append(gradients(jax.shard_map(dot, in_specs=rows, out_specs=P("data")), *split(*rows)))
    batch = jax.device_put(np.stack([x, x]), P("data"))
    per_example = jax.vmap(lambda x, w: gradients(dot, x, w), (0, None))(batch, w)
    found.append(np.asarray(per_example)[:, 1])
    einsum = fp8kit.jax.einsum("mxfp8")
    swapped = lambda x, w, **options: einsum("bi,io->ob", x, w, **options)
    by_columns = lambda x, w: swapped(x, w, out_sharding=P(None, "data"))
    found.append(gradients(by_columns, *split(*depth)))
    by_shard = jax.shard_map(swapped, in_specs=rows, out_specs=P(None, "data"))
    found.append(gradients(by_shard, *split(*rows)))
    # A shard is a product of its own, as a matrix of a batch is.
    experts = lambda x, w: fp8kit.jax.einsum("nvfp4")("ebi,eio->ebo", x, w)
    stacks = [jax.device_put(a.reshape(2, 32, 64)[..., :32], P("data")) for a in (x, w)]
    by_shard = jax.shard_map(experts, in_specs=P("data"), out_specs=P("data"))
    def pulled_back(product):  # a fixed gradient, since its bits seed the rounding
        return jax.jit(lambda x, w: jax.vjp(product, x, w)[1](x))(*stacks)
    np.testing.assert_allclose(pulled_back(by_shard), pulled_back(experts), atol=1e-3)
for each in found:
    np.testing.assert_allclose(each, wanted, atol=1e-2)
"""


@pytest.mark.heavy
def test_explicit_sharding_and_shard_map():
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", BY_HAND], env=os.environ | devices, check=True)


@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_large_and_small_scales_cancel(recipe):
    product = jax.jit(lambda x, w: dot_general(recipe)(x, w, MATRICES))
    for a, b in (1e37, 1e-30), (1e-30, 1e37), (1e-18, 1e-18):
        found = product(np.full((2, 160), a, "f4"), np.full((160, 2), b, "f4"))
        np.testing.assert_allclose(found, 160 * a * b, rtol=0.1)


@pytest.mark.heavy
def test_a_flax_model_learns_as_in_float32():
    teacher, x = normal(32, 10), normal(4096, 32)
    labels = (np.tanh(x) @ teacher + 2 * normal(4096, 10)).argmax(1)

    def final_loss(dot):
        layers = (
            nn.DenseGeneral((4, 16), dot_general=dot),
            nn.gelu,
            nn.DenseGeneral(10, (-2, -1), dot_general=dot),
        )
        model = nn.Sequential(layers)

        def loss(weights, x, labels):
            return -nn.log_softmax(model.apply(weights, x))[jnp.arange(len(x)), labels].mean()

        def update(weights, batch):
            return jax.tree.map(
                lambda w, g: w - 0.2 * g, weights, jax.grad(loss)(weights, *batch)
            ), None

        batches = (
            np.tile(x[:3072], (8, 1)).reshape(-1, 128, 32),
            np.tile(labels[:3072], 8).reshape(-1, 128),
        )
        weights = jax.lax.scan(update, model.init(jax.random.key(0), x[:1]), batches)[0]
        return float(jax.jit(loss)(weights, x[3072:], labels[3072:]))

    wide, narrow = final_loss(None), final_loss(dot_general("rowwise"))
    print(wide, narrow)
    assert wide < 0.6 * np.log(10)
    assert 0 < abs(narrow / wide - 1) < 0.005
