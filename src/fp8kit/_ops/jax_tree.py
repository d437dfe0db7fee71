"""`ScaledArray` as a JAX pytree, whose leaves are its data and its scales."""

import dataclasses
from typing import Any

import jax

from fp8kit._backends.libraries import describe
from fp8kit._backends.libraries.jax import JAX
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import Scheme

_KEYS = jax.tree_util.GetAttrKey("data"), jax.tree_util.GetAttrKey("scale")


def _flatten(scaled: ScaledArray) -> tuple[Any, tuple[Scheme, int]]:
    data = scaled.data
    if (structure := vars(scaled).get("_structure")) is None:
        structure = scaled.scheme, data.ndim
        if not JAX.has_dtype(scaled.scheme.format):
            data = describe(data).library.view(data, "uint8")
    return tuple(zip(_KEYS, (data, scaled.scale), strict=True)), structure


def _unflatten(structure: tuple[Scheme, int], leaves: Any) -> ScaledArray:
    (scheme, rank), (data, scale) = structure, leaves
    # `vmap` and `scan` put axes in front, along which no scale is shared.
    if getattr(data, "ndim", rank) > rank and (scheme.block is None or len(scheme.block) > rank):
        scheme = dataclasses.replace(scheme, block=scheme._block_at_rank(rank) or (1,))
    scaled = ScaledArray._unchecked(data, scale, scheme=scheme)
    vars(scaled)["_structure"] = structure  # JAX may use leaves that have no rank
    return scaled


jax.tree_util.register_pytree_with_keys(ScaledArray, _flatten, _unflatten)
