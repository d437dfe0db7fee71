"""A product whose `dot_general` takes the FP8 types themselves, so that a compiler can see it.

XLA's GPU rewriter matches such operands with a float32 result. Scales are applied to the sums. If
they change along K, a loop takes one block of K at a time.
"""

import math

import jax
import jax.numpy as jnp

from fp8kit._backends.protocol import Array, Parts
from fp8kit._spec.format import Format

_SHORTEST_BLOCK = 16  # cuBLAS takes K in multiples of this


def is_fp8(x: Parts) -> bool:
    """Whether its elements are held in a signed 8-bit float type."""
    format = x.data.element
    is_byte = isinstance(format, Format) and format.bits == 8 and format.signed
    return is_byte and x.data.array.dtype != jnp.uint8


def depth_of_step(a: Parts, b: Parts) -> int | None:
    """The length of K over which no scale changes, or None if that is too short to be of use."""
    depth = a.shape[-1]
    pairs = (a, -1), (b, -min(2, len(b.shape)))
    blocks = [x.block[axis] for x, axis in pairs if x.scheme and x.scale.shape[axis] != 1]
    if not blocks:
        return depth
    return math.gcd(*blocks) if depth and math.gcd(*blocks) >= _SHORTEST_BLOCK else None


def product(a: Parts, a_scale: Array | None, b: Parts, b_scale: Array | None, step: int) -> Array:
    """The float32 product, given float32 scales and the result of `depth_of_step`."""
    left, left_scale = _as_rows(a, a_scale, step, transposed=False)
    right, right_scale = _as_rows(b, b_scale, step, transposed=True)
    batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if right.ndim > 2 else ()
    if batch:
        left, right = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    axes = ((left.ndim - 1,), (right.ndim - 1,)), (tuple(range(len(batch))),) * 2

    def scaled_sums(x: Array, y: Array, x_scale: Array, y_scale: Array) -> Array:
        # With the default precision, XLA would ask cuBLAS never to promote its sums.
        sums = jax.lax.dot_general(x, y, axes, "highest", jnp.float32)
        return _scaled(sums, x_scale, y_scale.mT)

    if step == a.shape[-1]:
        total = scaled_sums(left, right, left_scale, right_scale)
    else:
        count = -(-a.shape[-1] // step)
        scales = (_in_steps(x, count, 1, repeat=True) for x in (left_scale, right_scale))
        steps = _in_steps(left, count, step), _in_steps(right, count, step), *scales
        # The carry must be sharded as a step's sums are. Only the type of this product is used.
        zeros = jnp.zeros_like(scaled_sums(*(x[0] for x in steps)))
        total = jax.lax.scan(lambda sums, x: (sums + scaled_sums(*x), None), zeros, steps)[0]
    return total.squeeze([-2] * (len(a.shape) == 1) + [-1] * (len(b.shape) == 1))


def _scaled(sums: Array, first: Array, second: Array) -> Array:
    """Sums times two scales, in an order that leaves float32's range only if the result does."""
    cancel = (first > 1) != (second > 1)
    return sums * jnp.where(cancel, first * second, first) * jnp.where(cancel, 1, second)


def _as_rows(x: Parts, scale: Array | None, step: int, transposed: bool) -> tuple[Array, Array]:
    """The elements with K last, and scales that broadcast over them with one for each step of K."""
    data = x.data.array
    if scale is None:
        scale = jnp.ones((1,) * data.ndim, jnp.float32)
    along_k = data.ndim - 1 - (transposed and data.ndim > 1)
    for axis, length in enumerate(data.shape):
        unit = step if axis == along_k else 1
        if scale.shape[axis] != 1 and x.block[axis] != unit:
            spread = jnp.repeat(scale, x.block[axis] // unit, axis)
            scale = jax.lax.slice_in_dim(spread, 0, -(-length // unit), axis=axis)
    if data.ndim == 1:
        return data[None], scale[None]
    return (data.mT, scale.mT) if transposed else (data, scale)


def _in_steps(x: Array, count: int, step: int, repeat: bool = False) -> Array:
    """The last axis cut into steps, which become the first. Elements are padded with zeros."""
    if repeat:
        x = jnp.broadcast_to(x, (*x.shape[:-1], count))
    elif short := count * step - x.shape[-1]:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, short)])
    return jnp.moveaxis(x.reshape(*x.shape[:-1], count, step), -2, 0)
