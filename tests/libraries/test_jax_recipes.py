"""NVFP4 training, remat policies and einsum in JAX, against NumPy and JAX's plain product."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from flax import nnx

import fp8kit as fp8
from fp8kit.jax import dot_general, einsum
from fp8kit.jax._operands import both_ways

MATRICES = ((1,), (0,)), ((), ())
BATCHES = ((2,), (1,)), ((0,), (0,))
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
NVFP4 = fp8.Scheme.of("nvfp4")
POLICIES = jax.checkpoint_policies


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def step(product, x, w, gradient):
    y, backward = jax.vjp(product, x, w)
    return y, *backward(gradient)


def rounded(x, scheme, rounding="nearest_even"):
    if scheme is None:
        return x
    seed = int(x.view("u4").sum(dtype="u4")) if rounding == "stochastic" else None
    scheme = dataclasses.replace(scheme, packed=False)
    return fp8.dequantize(fp8.quantize(x, scheme, rounding=rounding, seed=seed))


def mixed(x, size):
    matrix = scipy.linalg.hadamard(size) * np.resize(SIGNS, size) / np.sqrt(size)
    runs = np.pad(x, [(0, -len(x) % size), (0, 0)]).reshape(-1, size, x.shape[1])
    return (matrix @ runs).reshape(-1, x.shape[1]).astype("f4")


def reference_step(recipe, x, w, gradient):
    of_gradient = functools.partial(
        rounded, scheme=recipe.gradient, rounding=recipe.gradient_rounding
    )
    mixed_x, mixed_gradient = (mixed(each, recipe.hadamard).T for each in (x, gradient))
    return (
        rounded(x, recipe.input) @ rounded(w.T, recipe.weight).T,
        of_gradient(gradient) @ rounded(w, recipe.weight).T,
        rounded(mixed_x, recipe.input) @ of_gradient(mixed_gradient).T,
    )


@pytest.mark.parametrize(
    "recipe",
    [
        fp8.Recipe.of("nvfp4"),
        fp8.Recipe("tensor", None, None, hadamard=64),
        fp8.Recipe(None, None, "mxfp4", hadamard=32),
    ],
    ids=["nvfp4", "wide gradient", "wide input"],
)
def test_each_matrix_of_a_batch_takes_the_step_that_numpy_does(recipe):
    sizes = np.float32([1, 3e-6])[:, None, None]
    x, w = normal(2, 40, 35) * sizes, normal(2, 35, 21) * sizes
    # Sums of these are exact, so that the reference takes the same checksum for a seed.
    gradient = np.round(normal(2, 40, 21) * 1024) * np.float32([1, 2**-20])[:, None, None]
    gradient += gradient == 0
    product = functools.partial(dot_general(recipe), dimension_numbers=BATCHES)
    found = jax.jit(functools.partial(step, product))(x, w, gradient)
    for index in range(2):
        wanted = reference_step(recipe, x[index], w[index], gradient[index])
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours[index], theirs, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("size", [16, 32, 128])
def test_the_transform_rounds_as_the_butterflies_do(size):
    x = normal(size + 3, 40)
    factors = np.float32(np.resize(SIGNS, size) * size**-0.5)
    runs = np.pad(x, [(0, size - 3), (0, 0)]).reshape(2, size, 40) * factors[:, None]
    for distance in 2 ** np.arange(size.bit_length() - 1):
        a, b = runs.reshape(-1, 2, distance, 40).swapaxes(0, 1)
        runs = np.stack([a + b, a - b], 1)
    found = jax.jit(lambda x: both_ways(x, None, "nearest_even", size)[1])(x)
    np.testing.assert_array_equal(found.T, runs.reshape(-1, 40))


def test_stochastic_gradients_are_unbiased():
    x, w, gradient = normal(16, 16), normal(16, 17), normal(16, 17)
    # The values are the seed, so each draw changes one, in a column that is otherwise left out.
    w[:, 16], gradient[:, 16] = 0, 0
    draws = np.repeat(gradient[None], 2000, 0)
    draws[:, 0, 16] = normal(2000) / 10
    product = functools.partial(dot_general("nvfp4"), dimension_numbers=MATRICES)
    _, of_x, of_w = jax.jit(jax.vmap(lambda each: step(product, x, w, each)))(draws)

    def clipped(x):  # a scale that was rounded down cuts off its block's largest values
        q = fp8.quantize(x, dataclasses.replace(NVFP4, packed=False))
        limits = np.repeat(6 * q.scale.astype("f4") * q.tensor_scale, 16, 1)
        return x.clip(-limits, limits)

    gradient, weight = gradient[:, :16], rounded(w[:, :16], fp8.Recipe.of("nvfp4").weight)
    wanted = (
        clipped(gradient) @ weight.T,
        rounded(mixed(x, 16).T, NVFP4) @ clipped(mixed(gradient, 16).T).T,
    )
    for found, mean in zip((of_x, of_w[..., :16]), wanted, strict=True):
        found = np.asarray(found, float)
        assert found.std(0).min() > 0.05
        assert (np.abs(found.mean(0) - mean) < 4.5 * found.std(0) / np.sqrt(2000)).all()


@pytest.mark.parametrize(
    ("scheme", "rounding"),
    [
        (NVFP4, "nearest_even"),
        (NVFP4, "stochastic"),
        (dataclasses.replace(NVFP4, block=(16, 16), packed=False), "nearest_even"),
        (dataclasses.replace(NVFP4, scale_rule="ceil", tensor_scale=False), "nearest_even"),
        (fp8.Scheme.of("mxfp4"), "nearest_even"),
        (fp8.Scheme.of("tile", format="e5m2fnuz"), "stochastic"),
    ],
    ids=str,
)
def test_operands_have_the_bytes_of_quantize(scheme, rounding):
    scheme = dataclasses.replace(scheme, packed=False)
    halves = np.arange(2**16, dtype="u2").view("f2").astype("f4").reshape(-1, 16)
    ties = np.zeros_like(halves)  # of elements, and then of scales, under a tensor scale of 1
    ties[0], ties[1:], ties[-1, 0] = (
        np.arange(16) / 4 + 2.25,
        np.arange(4095)[:, None] * 3 / 8,
        2688,
    )
    scattered = normal(4096, 16) * np.exp2(normal(4096, 1) * 4)
    scattered[:16] = 0
    largest = scattered / np.abs(scattered).max() * np.finfo("f4").max
    tiny = np.where(np.abs(scattered) > 1e-3, scattered * np.float32(1e-32), 0)
    quantize = jax.jit(lambda x: both_ways(x, scheme, rounding)[0])
    for x in halves, halves.reshape(16, -1).T, ties, scattered, largest, tiny, 0 * ties:
        seed = int(x.view("u4").sum(dtype="u4")) if rounding == "stochastic" else None
        found, wanted = quantize(x), fp8.quantize(x, scheme, rounding=rounding, seed=seed)
        scale = wanted.scale.astype("f4") * (wanted.tensor_scale if scheme.tensor_scale else 1)
        np.testing.assert_array_equal(found.scale, scale)
        np.testing.assert_array_equal(np.asarray(found.data).view("u1"), wanted.data.view("u1"))


def test_nvfp4_holds_at_both_ends_of_float32():
    product = jax.jit(lambda x, w: dot_general("nvfp4")(x, w, MATRICES))
    for a, b in (np.finfo("f4").max, 1e-30), (1e-30, 1e37), (3e-38, 1e30):
        x, w = np.full((2, 16), a, "f4"), np.full((16, 2), b, "f4")
        np.testing.assert_allclose(product(x, w), 16 * float(a) * b, rtol=0.2)


def test_x64_changes_nothing():
    x = normal(4, 32)
    with jax.enable_x64(True):
        found = jax.jit(lambda x: both_ways(x, NVFP4, "stochastic")[0])(x)
        np.testing.assert_array_equal(
            fp8.dequantize(found), rounded(x, NVFP4, "stochastic"), strict=True
        )


def test_the_program_of_an_nvfp4_step_is_small():
    def lines(recipe):
        product = functools.partial(dot_general(recipe), dimension_numbers=MATRICES)
        lowered = jax.jit(functools.partial(step, product)).lower(*[normal(64, 64)] * 3)
        return len(lowered.as_text().splitlines())

    assert lines("nvfp4") < 3 * lines("mxfp8")


def saved(dot, policy, layers):
    """The size and type of each array that two checkpointed layers keep for their gradients."""

    def dense(x, w, numbers=MATRICES):
        return jnp.tanh(dot(x, w, numbers))

    layer = {
        "dense": lambda x, w: dense(x[0], w[0])[None],
        "batched": lambda x, w: dense(x, w, BATCHES),
        "mapped inputs": lambda x, w: jax.vmap(dense, (0, None))(x, w[0]),
        "mapped experts": jax.vmap(dense),
        "scanned": lambda x, w: jax.lax.scan(lambda x, w: (dense(x, w), None), x[0], w)[0][None],
    }[layers]
    block = jax.checkpoint(lambda x, w: layer(x, w).sum(), policy=policy)
    x, w = (jax.ShapeDtypeStruct((3, rows, 256), jnp.bfloat16) for rows in (8, 256))
    kept = jax.eval_shape(lambda x, w: jax.vjp(block, x, w)[1], x, w)
    return sorted((each.shape, each.dtype.name) for each in jax.tree.leaves(kept))


@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        ("rowwise", "dense"),
        ("mxfp8", "dense"),
        ("nvfp4", "dense"),
        ("blockwise", "batched"),
        ("current", "mapped inputs"),
        ("current", "mapped experts"),
        ("current", "scanned"),
    ],
)
def test_remat_policies_save_what_they_do_of_a_plain_product(recipe, layers):
    for policy in None, POLICIES.dots_saveable, POLICIES.checkpoint_dots_with_no_batch_dims:
        assert saved(dot_general(recipe), policy, layers) == saved(
            jax.lax.dot_general, policy, layers
        )


def test_a_saved_product_is_not_computed_again_and_costs_no_other():
    def loss(x, w):
        return jnp.tanh(dot_general("rowwise")(x, w, MATRICES)).sum()

    x, w, results = normal(8, 32), normal(32, 16) / 6, []
    for policy, count in (None, 4), (POLICIES.checkpoint_dots_with_no_batch_dims, 3):
        both = jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1))
        lowered = jax.jit(both).lower(x, w)
        assert lowered.as_text().count("contracting_dims = [1]") == count
        compiled = lowered.compile()
        results.append(compiled(x, w))
    assert compiled.as_text().count(" dot(") == 3
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *results)


WEIGHT_ONLY = fp8.Recipe(None, fp8.Scheme.of("tensor", format="e5m2"), None)


@pytest.mark.parametrize(
    ("subscripts", "x", "w"),
    [
        ("bi,io->bo", (5, 5), (5, 5)),
        ("bi,io->ob", (5, 5), (5, 5)),
        ("btd,hdk->bhtk", (2, 3, 7), (4, 7, 5)),
        ("...i,oi->o...", (2, 3, 7), (4, 7)),
        ("ebis,eio->eob", (1, 3, 7, 2), (1, 7, 5)),
    ],
)
def test_einsum_takes_its_second_operand_for_the_weight(subscripts, x, w):
    x, w = normal(*x), normal(2, *w)[1]
    plain = functools.partial(jnp.einsum, subscripts)
    gradient = normal(*jax.eval_shape(plain, x, w).shape)
    ours = functools.partial(einsum(WEIGHT_ONLY), subscripts)
    found = jax.jit(functools.partial(step, ours))(x, w, gradient)
    wanted = jax.jit(functools.partial(step, plain))(x, rounded(w, WEIGHT_ONLY.weight), gradient)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, wanted)


def test_einsum_in_flax():
    op, x = einsum(WEIGHT_ONLY), normal(3, 7)
    layer = nnx.Einsum(
        "bi,io->ob",
        (7, 4),
        kernel_init=lambda *_: jnp.array(normal(7, 4)),
        einsum_op=op,
        rngs=nnx.Rngs(0),
    )
    wanted = (x @ rounded(normal(7, 4), WEIGHT_ONLY.weight)).T
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), wanted, atol=1e-5)
    with pytest.raises(TypeError, match="an input and a weight"):
        op("ab,bc,cd->ad", x, x.T, x)


@pytest.mark.parametrize(
    "recipe",
    [
        WEIGHT_ONLY,
        "blockwise",
        fp8.Recipe.of("current", weight_rounding="stochastic"),
        fp8.Recipe.of("current", hadamard=16),
    ],
    ids=["one scheme", "two schemes", "two roundings", "hadamard"],
)
def test_jaxs_einsum_is_refused_where_it_swaps_the_operands(recipe):
    x, dot = normal(4, 4), dot_general(recipe)
    for function in dot, lambda *given, **options: dot(*given, **options):
        for subscripts, *operands in ("bi,io->ob", x, x), ("ab,bc,cd->ad", x, x, x):
            with pytest.raises(ValueError, match=r"fp8kit\.jax\.einsum"):
                jnp.einsum(subscripts, *operands, _dot_general=function)


@pytest.mark.parametrize(("recipe", "result"), [(WEIGHT_ONLY, "bo"), ("rowwise", "ob")], ids=repr)
def test_jaxs_einsum_works_where_the_order_is_kept_or_does_not_matter(recipe, result):
    x, w, subscripts = normal(3, 7), normal(7, 4), f"bi,io->{result}"
    found = jnp.einsum(subscripts, x, w, _dot_general=dot_general(recipe))
    wanted = jax.jit(functools.partial(einsum(recipe), subscripts))(x, w)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
