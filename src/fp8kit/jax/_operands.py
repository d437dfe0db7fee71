"""Prepares the matrices of a training step for their products, and multiplies them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fp8kit._ops.matmul import matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding
from fp8kit._spec.recipe import hadamard_factors
from fp8kit._spec.scheme import Scheme
from fp8kit.jax import _in_floats


def both_ways(
    x: jax.Array, scheme: Scheme | None, rounding: Rounding, hadamard: int = 0
) -> tuple[Any, Any]:
    """A float32 matrix and its transpose, each scaled along its last axis.

    For the transpose, each run of `hadamard` rows is first mixed by the Hadamard transform.
    """
    transposed = (_mixed(x, hadamard) if hadamard else x).T
    if scheme is None:
        return x, transposed
    scheme = for_matrices(scheme)
    by_rows = _quantize(x, scheme, rounding)
    height, width = geometry.block_at_rank(scheme, 2)
    if height == width and not hadamard:
        return by_rows, by_rows.T
    return by_rows, _quantize(transposed, scheme, rounding)


def for_matrices(scheme: Scheme) -> Scheme:
    """The scheme with a block of two axes, and without packing, which changes no value."""
    return dataclasses.replace(scheme, block=geometry.block_at_rank(scheme, 2), packed=False)


def times_transpose(a: Any, b: Any) -> jax.Array:
    """`a @ b.T` in float32, for results of `both_ways`."""
    if not all(isinstance(x, ScaledArray) and x.scheme.format.bits == 8 for x in (a, b)):
        # `matmul` would widen them too, but in a far larger program.
        a, b = (_in_floats.dequantize(x) if _in_floats.can_dequantize(x) else x for x in (a, b))
    product: jax.Array = matmul(a, b.T, accumulator="native")
    return product


def _quantize(x: jax.Array, scheme: Scheme, rounding: Rounding) -> ScaledArray[Any]:
    # `dot_general` is given no key, so the seed is a checksum of the values.
    seed = x.view(jnp.uint32).sum(dtype=jnp.uint32) if rounding == "stochastic" else None
    if x.size and _in_floats.can_quantize(scheme, rounding):
        quantized: ScaledArray[Any] = _in_floats.quantize(x, scheme, seed)
        return quantized
    return quantize(x, scheme, rounding=rounding, seed=seed)


@functools.partial(jax.jit, static_argnames="size")
def _mixed(x: jax.Array, size: int) -> jax.Array:
    """The Hadamard transform of each run of `size` rows. Rows of zeros fill up the last run."""
    rows, width = x.shape
    count = -(-rows // size)
    runs = jnp.pad(x, [(0, count * size - rows), (0, 0)]).reshape(count, size, width)

    def butterflies(_: Any, runs: jax.Array) -> jax.Array:
        # Listing the sums before the differences makes neighbours of the rows that the next stage
        # combines. After the last stage, every row is back in its place.
        even, odd = runs[:, ::2], runs[:, 1::2]
        return jnp.concatenate([even + odd, even - odd], 1)

    # The loop also keeps XLA from fusing the factors into the first sums, which would round less.
    runs = runs * jnp.array(hadamard_factors(size), jnp.float32)[:, None]
    mixed: jax.Array = jax.lax.fori_loop(0, size.bit_length() - 1, butterflies, runs)
    return mixed.reshape(count * size, width)
