"""`dot_general`: JAX's product, with quantized operands in it and in both of its gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fp8kit._spec.recipe import Recipe, RecipeLike, hadamard_size, recipe_of
from fp8kit.jax import _remat
from fp8kit.jax._operand_order import require_input_first
from fp8kit.jax._operands import both_ways, times_transpose


def dot_general(recipe: RecipeLike = "current") -> Callable[..., jax.Array]:
    """A function like `jax.lax.dot_general`, for Flax's `Dense` and `DenseGeneral`.

    Its first operand is the recipe's input, and its second the weight. Each is seen as a matrix
    for each index of the batch axes, and quantized along the contracted axes. Sums are float32,
    whatever `precision` is. `jnp.einsum` can swap its operands, so use `einsum` for subscripts.

    Args:
        recipe: A `Recipe` without a history, or `"current"`, `"rowwise"`, `"blockwise"`,
            `"mxfp8"` or `"nvfp4"`.

    >>> dot_general("mxfp8")(jnp.array([1.0, 0.3]), jnp.ones(2), (((0,), (0,)), ((), ()))).item()
    1.3125
    """
    return functools.partial(_dot_general, stateless_recipe(recipe))


def stateless_recipe(recipe: RecipeLike) -> Recipe:
    """The recipe, unless it needs a history."""
    known = recipe_of(recipe)
    if known.history:
        raise ValueError("fp8kit.jax keeps no history for delayed scaling: use 'current'")
    return known


def _dot_general(
    recipe: Recipe,
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    require_input_first(recipe, lhs, rhs)
    return quantized_dot(recipe, lhs, rhs, dimension_numbers, preferred_element_type, out_sharding)


def quantized_dot(
    recipe: Recipe,
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    preferred_element_type: Any,
    out_sharding: Any,
    weight_first: bool = False,
) -> jax.Array:
    """`jax.lax.dot_general` under a recipe. `weight_first` says that `lhs` is the weight."""
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    dtype = jnp.result_type(preferred_element_type or jnp.promote_types(lhs.dtype, rhs.dtype))
    if not all(jnp.issubdtype(each, jnp.floating) for each in (lhs.dtype, rhs.dtype, dtype)):
        raise TypeError(
            f"an FP8 product takes and gives floats; got {lhs.dtype}, {rhs.dtype} and {dtype}"
        )
    # JAX's own function checks the dimension numbers, and says how the result is sharded.
    plain = functools.partial(
        jax.lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding
    )
    lhs, rhs = _varying_alike(lhs.astype(jnp.float32), rhs.astype(jnp.float32))
    result = jax.make_jaxpr(plain)(lhs, rhs).out_avals[0]
    contracted, batch = dimension_numbers

    def product(*operands: jax.Array) -> jax.Array:
        left, right = map(_as_matrices, operands, batch, contracted)
        is_batched = len(batch[0]) > 0
        multiply = functools.partial(_product, recipe)
        multiply = jax.vmap(multiply) if is_batched else multiply
        sums = multiply(right, left).mT if weight_first else multiply(left, right)
        sums = sums.astype(dtype).reshape(result.shape)
        return _remat.as_product_of(sums, left, right, is_batched)

    if axes := result.sharding.mesh.explicit_axes:
        # Blocks cut across shards, and gradients sum over them, so the compiler must lay them out.
        product = jax.sharding.auto_axes(product, axes=axes, out_sharding=result.sharding)
        lhs, rhs = _on_mesh(lhs), _on_mesh(rhs)
    return product(lhs, rhs)


def _on_mesh(x: jax.Array) -> jax.Array:
    """Under `vmap`, JAX fails to transpose `auto_axes`, or `reshard`, of an array with no mesh."""
    if not jax.typeof(x).sharding.mesh.empty or jax.sharding.get_abstract_mesh().empty:
        return x
    return x * jnp.ones((), x.dtype, out_sharding=jax.sharding.PartitionSpec())


def _varying_alike(*operands: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, this makes JAX sum the gradient of an operand that devices share."""
    varying = [_varying_axes(x) for x in operands]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, missing, strict=True)
    ]


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    kind = jax.typeof(x)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _as_matrices(x: jax.Array, batch: Sequence[int], contracted: Sequence[int]) -> jax.Array:
    """x as (batch, free, contracted), or as one matrix if it has no batch axes."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, contracted)]
    return x.transpose([*batch, *free, *contracted]).reshape(shape if len(batch) else shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(recipe: Recipe, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _forward(recipe, x, weight)[0]


def _forward(recipe: Recipe, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    inputs = both_ways(x, recipe.input, recipe.input_rounding, hadamard_size(recipe))
    weights = both_ways(weight, recipe.weight, recipe.weight_rounding)
    return _remat.hidden(times_transpose)(inputs[0], weights[0]), (inputs[1], weights[1])


def _backward(recipe: Recipe, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    by_rows, by_columns = both_ways(
        gradient, recipe.gradient, recipe.gradient_rounding, hadamard_size(recipe)
    )
    return times_transpose(by_rows, saved[1]), times_transpose(by_columns, saved[0])


_product.defvjp(_forward, _backward)
