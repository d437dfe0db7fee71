"""`ScaledArray` as a JAX pytree, whose leaves are its data and its scales."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
import jax.export

from fp8kit._backends.libraries import describe
from fp8kit._backends.libraries.jax import JAX
from fp8kit._ops.scaled_array import ScaledArray, array_names
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, Shape, scheme_from_key


class _Structure(NamedTuple):
    """A `ScaledArray`'s static data, which outlasts JAX's stacking and splitting of the leaves."""

    scheme: Scheme
    rank: int | None  # the data's rank, if a new leading axis would fall inside the block
    partial_blocks: Shape  # lets `require_scaled` notice a split or join inside a block


def _flatten(scaled: ScaledArray) -> tuple[Any, _Structure]:
    data, scheme = scaled.data, scaled.scheme
    arrays = {name: getattr(scaled, name) for name in array_names(scheme)}
    if (structure := vars(scaled).get("_structure")) is None:
        rank = data.ndim if geometry.block_at_rank(scheme, data.ndim + 1)[0] != 1 else None
        structure = _Structure(scheme, rank, geometry.partial_blocks(scheme, scaled.shape))
        if not JAX.has_dtype(scheme.format):
            arrays["data"] = describe(data).library.view(data, "uint8")
    return tuple(
        zip(map(jax.tree_util.GetAttrKey, arrays), arrays.values(), strict=True)
    ), structure


def _unflatten(structure: _Structure, leaves: Any) -> ScaledArray:
    scheme, rank, _ = structure
    arrays = dict(zip(array_names(scheme), leaves, strict=True))
    # `vmap` and `scan` put axes in front, along which no scale is shared.
    if rank is not None and getattr(arrays["data"], "ndim", rank) > rank:
        scheme = dataclasses.replace(scheme, block=geometry.block_at_rank(scheme, rank) or (1,))
    scaled = ScaledArray._unchecked(**arrays, scheme=scheme)
    vars(scaled)["_structure"] = structure  # JAX may use leaves that have no shape
    return scaled


def _deserialize(text: bytes) -> _Structure:
    key, rank, partial_blocks = json.loads(text)
    return _Structure(scheme_from_key(key), rank, tuple(partial_blocks))


jax.tree_util.register_pytree_with_keys(ScaledArray, _flatten, _unflatten)
jax.export.register_pytree_node_serialization(
    ScaledArray,
    serialized_name="fp8kit.ScaledArray",
    serialize_auxdata=lambda found: json.dumps([found.scheme._key, *found[1:]]).encode(),
    deserialize_auxdata=_deserialize,
)
