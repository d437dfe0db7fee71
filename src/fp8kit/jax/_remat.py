"""Makes the policies of `jax.checkpoint` see a quantized product as one plain `dot_general`.

A policy picks the values to save by the operation that made them. The operations of a quantized
product would mislead it: they can give a partial sum for each block, and never give the result.
So they are hidden, and the result passes through a `dot_general` that multiplies it by one.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp


def hidden(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The function as one operation, which policies do not look into. It has no derivative."""
    operation = jax.custom_jvp(function)
    operation.defjvp(_refuse_derivative)
    return operation


def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError("a quantized product has only first derivatives, in reverse mode")


def as_product_of(result: jax.Array, lhs: jax.Array, rhs: jax.Array, batched: bool) -> jax.Array:
    """`result` from a `dot_general` that has batch axes if a plain one of `lhs` and `rhs` would."""
    batch = (0,) * batched
    one = _one(*(jax.lax.stop_gradient(jnp.sum(x.ravel()[:0])) for x in (lhs, rhs)))
    ones = jnp.broadcast_to(one.astype(result.dtype), result.shape[:batched])
    return jax.lax.dot_general(result, ones, (((), ()), (batch, batch)), "highest")


@jax.custom_batching.custom_vmap
def _one(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The number 1. `vmap` maps it only if it maps both scalars, as it would add a batch axis."""
    return jnp.ones((), jnp.float32)


@_one.def_vmap
def _(size: int, mapped: list[bool], *scalars: jax.Array) -> tuple[Any, bool]:
    one = _one(*(x.sum() for x in scalars))
    return (jnp.broadcast_to(one, (size,)), True) if all(mapped) else (one, False)
