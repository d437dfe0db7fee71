"""The verbs under JAX's transformations, and their lowered text in XLA and the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Scheme

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.stablehlo import RUNNERS

pytestmark = pytest.mark.filterwarnings("error")

X = inputs.spread_out(np.random.default_rng(0), (4, 37, 70)).astype(np.float32)
IN_JAX = [f for f in inputs.WITH_DTYPE if f.name != "float8_e5m3fnu" and f.bits != 6]
STOCHASTIC = {"rounding": "stochastic"}


def assert_same_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_same_bytes(ours, theirs)


def same_under_jit(function, *arguments):
    assert_same_trees(jax.jit(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("format", inputs.FORMATS, ids=str)
def test_every_format(format):
    """Each mode is a program to compile, so they take turns."""
    turn = inputs.FORMATS.index(format)
    rounding, overflow = oracle.MODES[turn * 7 % len(oracle.MODES)]

    def verbs(x, seed):
        mode = {"rounding": rounding, "overflow": overflow}
        codes = fp8.encode(x, format, **mode, seed=seed if rounding == "stochastic" else None)
        return codes, fp8.decode(codes, format), fp8.round(x, format)

    same_under_jit(verbs, inputs.edges(format, np.float32), 7)


@pytest.mark.parametrize("format", IN_JAX, ids=str)
@pytest.mark.parametrize("runner", RUNNERS)
def test_lowered_casts_use_the_real_type(format, runner):
    def there_and_back(x):
        return (narrow := fp8.cast(x, format)), fp8.cast(narrow, "float32")

    x = inputs.edges(format, np.float32)
    text = jax.jit(there_and_back).lower(x).as_text()
    assert f"x{format.name_in('stablehlo')}>" in text
    assert "custom_call" not in text
    for actual, expected in zip(RUNNERS[runner](text, x), there_and_back(x), strict=True):
        assert_same_bytes(actual, expected)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_lowered_layer(runner):
    def layer(x, weight, seed):
        a = fp8.quantize(x, Scheme("binary8p4se", (1, 32)), **STOCHASTIC, seed=seed)
        b = fp8.quantize(weight, "mxfp8")
        return a.data, a.scale, fp8.matmul(a, b.T)

    x, weight = X[0, :3, :40], X[1, :5, :40]
    text = jax.jit(layer).lower(x, weight, np.uint32(9)).as_text()
    (product,) = (line for line in text.splitlines() if "dot_general" in line)
    assert "precision = [HIGHEST, HIGHEST]" in product
    assert product.endswith("-> tensor<3x5xf32>")
    assert "3x40xui8" in text
    *exact, sums = RUNNERS[runner](text, x, weight, np.uint32(9))
    *expected, wanted = layer(x, weight, 9)
    for ours, theirs in zip(exact, expected, strict=True):
        assert_same_bytes(ours, theirs)
    np.testing.assert_allclose(sums, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    "scheme",
    [
        *("tensor", "channel", "tile", "block", "mxfp8"),
        Scheme("e2m1fn", (2, 16), scale_format="float16"),
        Scheme("e5m3fnu", (3, 1, 3), scale_format="bfloat16"),
    ],
    ids=str,
)
def test_scaling(scheme):
    x = X * np.float32([1e-42, 1e-36, 1, 1e30])[:, None, None]  # XLA flushes subnormals
    x[2, 0, 0], x[2, 5] = np.inf, 0

    def verbs(x):
        scaled = fp8.quantize(x, scheme)
        return scaled, fp8.dequantize(scaled.mT), fp8.dequantize(scaled, dtype="bfloat16")

    same_under_jit(verbs, x)


def test_no_quotient_becomes_a_reciprocal():
    rng, format = np.random.default_rng(0), fp8.Format.of("e4m3fn")
    x = np.float32(rng.choice(oracle.breakpoints(format)[:-3], (1000, 200)) * rng.random((1000, 1)))
    same_under_jit(lambda x: (fp8.quantize(x), fp8.quantize(x, scale=0.37)), x)


def test_wide_types():
    with jax.enable_x64():
        x = inputs.edges(fp8.Format.of("e5m2"), np.float64)
        same_under_jit(lambda x, seed: fp8.round(x, "e5m2", **STOCHASTIC, seed=seed), x, 2**62 + 1)
        same_under_jit(lambda x: fp8.encode(x, "e8m0fnu"), 3 ** np.arange(39))
    for name in ("float16", "bfloat16"):
        same_under_jit(lambda x: fp8.round(x, "e8m0fnu"), inputs.all_16_bit(name))


@pytest.mark.parametrize(
    ("seed", "number"),
    [
        (np.uint32(2**32 - 1), 2**32 - 1),
        (np.uint32([5, 2**31]), 2**63 + 5),
        ((np.uint32(5), np.uint32(1)), 2**32 + 5),
        (jax.random.key(3), 3),
        ((7, 1), 2**32 + 7),
    ],
    ids=["word", "array", "tuple", "key", "numbers"],
)
def test_seeds(seed, number):
    constant = jnp.asarray(X[0])

    def encode(seed):
        return fp8.encode(constant, "e5m2", **STOCHASTIC, seed=seed, offset=11)

    expected = fp8.encode(X[0], "e5m2", **STOCHASTIC, seed=number, offset=11)
    assert_same_bytes(encode(seed), expected)
    assert_same_bytes(jax.jit(encode)(seed), expected)


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_vmap_equals_a_loop(scheme):
    def quantize(x, seed):
        return fp8.quantize(x, scheme, **STOCHASTIC, seed=seed)

    x = X[:, 0]
    batch = jax.jit(jax.vmap(quantize))(x, jnp.arange(4, dtype=jnp.uint32))
    expected = np.stack([fp8.dequantize(quantize(row, seed)) for seed, row in enumerate(x)])
    assert_same_bytes(fp8.dequantize(batch), expected)
    assert_same_bytes(jax.jit(jax.vmap(fp8.dequantize))(batch), expected)
    assert_same_bytes(jax.lax.map(fp8.dequantize, batch), expected)


def test_a_tree_whose_leaves_no_longer_fit_is_refused():
    moved = jax.tree.map(lambda leaf: leaf[..., None], fp8.quantize(jnp.asarray(X)))
    with pytest.raises(ValueError, match="needs a scale of shape"):
        fp8.dequantize(moved)


def test_blocks_cannot_be_joined_or_split_inside():
    def joined(width):
        pieces = [fp8.quantize(jnp.full((1, width), size), "tile") for size in (7.0, 448.0)]
        return fp8.dequantize(jax.tree.map(lambda *leaves: jnp.hstack(leaves), *pieces))

    assert joined(128)[0, 127:129].tolist() == [7, 448]
    with pytest.raises(ValueError, match="at whole blocks"):
        joined(100)


def test_equal_arrays_have_one_structure():
    batched = jax.vmap(fp8.quantize)(X[0])
    assert jax.tree.structure(batched) == jax.tree.structure(fp8.quantize(X[0]))
    assert repr(jax.tree.map(jnp.shape, batched)).startswith("ScaledArray((37, 70), (37, 1),")


def test_an_export_can_be_stored():
    stored = jax.export.export(jax.jit(lambda x: fp8.quantize(x, "block")))(X).serialize()
    assert_same_trees(jax.export.deserialize(stored).call(X), fp8.quantize(X, "block"))


def test_products():
    weight, x = fp8.quantize(X[0], "block"), X[1:].astype(jnp.bfloat16)

    def product(x, weight):
        return fp8.matmul(x, weight.T, initial=np.arange(37.0), bias=x[0, :, 0])

    bound = 80 * 2.0**-24 * (np.abs(np.float32(x)) @ np.abs(fp8.dequantize(weight)).T + 1e4)
    with jax.default_matmul_precision("bfloat16"):
        assert (np.abs(jax.jit(product)(x, weight) - product(x, weight)) < 2 * bound).all()


def test_gradients():
    x, weights = jnp.array([0.3, 1e6]), jnp.array([2.0, 3.3])
    rounded = jax.grad(lambda x: fp8.round(x, "e4m3fn", overflow="saturate") @ weights)
    assert_same_bytes(rounded(x), weights)
    assert_same_bytes(jax.jit(rounded)(x), weights)
    ours = jax.grad(lambda x: fp8.cast(fp8.cast(x, "e5m2"), "float32") @ weights)(x)
    theirs = jax.grad(lambda x: x.astype(jnp.float8_e5m2).astype(jnp.float32) @ weights)(x)
    assert_same_bytes(ours, theirs)

    @jax.jit
    def fake(x):
        return fp8.dequantize(fp8.quantize(x))

    with pytest.raises(TypeError, match="quantize has no gradient"):
        jax.grad(lambda x: fake(x).sum())(x)
    assert_same_bytes(jax.grad(lambda x: fake(jax.lax.stop_gradient(x)) @ x)(x), fake(x))


def test_values_cannot_raise_in_a_trace():
    x = jnp.array([[-np.nan, 1.0]] * 4)
    assert jax.jit(lambda x: fp8.encode(x, "e2m1fn"))(x)[0].tolist() == [0, 2]
    assert jnp.isnan(jax.jit(lambda x: fp8.decode(x, "e2m1fn"))(np.uint8(16)))
    scaled = jax.jit(lambda s: fp8.quantize(x, scale=s))(jnp.array([[0], [-1], [np.inf], [2]]))
    assert np.isnan(scaled.scale).ravel().tolist() == [True, True, True, False]
    assert np.asarray(scaled.data).view(np.uint8)[:, 1].tolist() == [0, 0, 0, 0x30]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: fp8.round(x, "e5m2", **STOCHASTIC), "pass seed"),
        (lambda x: fp8.round(x, "e5m2", **STOCHASTIC, seed=x[0, 0]), "pair of uint32"),
        (lambda x: fp8.round(X, "e5m2", **STOCHASTIC, seed=x.argmax()), "needs a JAX array"),
        (lambda x: fp8.quantize(x, scale=-1.0), "positive and finite"),
        (lambda x: fp8.matmul(q := fp8.quantize(x), q.T, accumulator="ada"), "a traced array"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jax.jit(call)(X[0])
