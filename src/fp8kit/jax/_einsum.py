"""`einsum`: JAX's function of two operands, which keeps track of which one is the weight."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from fp8kit._spec.recipe import Recipe, RecipeLike
from fp8kit.jax._dot_general import quantized_dot, stateless_recipe


def einsum(recipe: RecipeLike = "current") -> Callable[..., jax.Array]:
    """A function like `jax.numpy.einsum` of two operands, for the `einsum_op` of `nnx.Einsum`.

    Its first operand is the recipe's input and its second the weight, whatever the subscripts
    are. They are multiplied as `dot_general` does it.

    Args:
        recipe: As for `dot_general`.

    >>> einsum("mxfp8")("i,i->", jnp.array([1.0, 0.3]), jnp.ones(2)).item()
    1.3125
    """
    return functools.partial(_einsum, stateless_recipe(recipe))


def _einsum(recipe: Recipe, subscripts: str, /, *operands: Any, **options: Any) -> jax.Array:
    """Runs the operations that JAX plans for the subscripts, with our product for its own."""
    if not isinstance(subscripts, str) or len(operands) != 2:
        raise TypeError(
            "fp8kit's einsum takes a string of subscripts, an input and a weight: write a longer "
            "product as several calls"
        )
    plan = jax.make_jaxpr(functools.partial(jnp.einsum, subscripts, **options))(*operands)
    program = plan.jaxpr
    if sum(step.primitive is jax.lax.dot_general_p for step in program.eqns) != 1:
        raise ValueError(f"JAX does not compute {subscripts!r} as one product of its operands")
    values = dict(zip(program.constvars + program.invars, (*plan.consts, *operands), strict=True))
    from_weight = {program.invars[1]}
    for step in program.eqns:
        arguments = [x.val if isinstance(x, Literal) else values[x] for x in step.invars]
        is_weight = [not isinstance(x, Literal) and x in from_weight for x in step.invars]
        (result,) = step.outvars
        if step.primitive is jax.lax.dot_general_p:
            lhs, rhs = arguments
            names = "dimension_numbers", "preferred_element_type", "out_sharding"
            settings = {name: step.params[name] for name in names}
            values[result] = quantized_dot(recipe, lhs, rhs, weight_first=is_weight[0], **settings)
        else:
            values[result] = step.primitive.bind(*arguments, **step.params)
        if any(is_weight):
            from_weight.add(result)
    total: jax.Array = values[program.outvars[0]]
    return total
