"""Refuses operands that `jnp.einsum` has swapped, if the recipe treats them differently."""

import inspect
import traceback
from typing import Any

from fp8kit._spec.recipe import Recipe, hadamard_size
from fp8kit.jax._operands import for_matrices


def require_input_first(recipe: Recipe, first: Any, second: Any) -> None:
    """Nothing in the arguments shows a swap, so this looks for `jnp.einsum` among the callers."""
    if _is_symmetric(recipe):
        return
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_einsum = frame.f_globals.get("__name__") == "jax._src.numpy.einsum"
        if is_einsum and not _kept_order(frame.f_locals, first, second):
            raise ValueError(
                "jnp.einsum may have swapped these operands, and the recipe treats the input and "
                "the weight differently: call fp8kit.jax.einsum(recipe)(subscripts, x, weight), "
                "or give nnx.Einsum `einsum_op=fp8kit.jax.einsum(recipe)`"
            )
        if is_einsum:
            return


def _is_symmetric(recipe: Recipe) -> bool:
    input, weight = (x and for_matrices(x) for x in (recipe.input, recipe.weight))
    same_rounding = input is None or recipe.input_rounding == recipe.weight_rounding
    return input == weight and same_rounding and not hadamard_size(recipe)


def _kept_order(variables: dict[str, Any], first: Any, second: Any) -> bool:
    """Whether einsum's variables prove that these are its only two operands, in their order."""
    if len(variables.get("contractions", ())) != 1 or first is second:
        return False
    pair = variables.get("lhs"), variables.get("rhs")
    by_position = dict(zip(variables.get("operand_indices", ()), pair, strict=False))
    return by_position.get(0) is first and by_position.get(1) is second
