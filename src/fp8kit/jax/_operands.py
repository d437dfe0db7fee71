"""Quantizes the matrices of a training step, in a small program where that is possible."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8kit._backends.libraries.jax import JAX
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding
from fp8kit._spec.scheme import Scheme


def both_ways(x: jax.Array, scheme: Scheme | None, rounding: Rounding) -> tuple[Any, Any]:
    """A batch of matrices and their transposes, each scaled along its last axis."""
    if scheme is None:
        return x, x.mT
    height, width = geometry.block_at_rank(scheme, 2)
    scheme = dataclasses.replace(scheme, block=(height, width), packed=False)
    by_rows = _quantize(x, scheme, rounding)
    return by_rows, by_rows.mT if height == width else _quantize(x.mT, scheme, rounding)


def _quantize(x: jax.Array, scheme: Scheme, rounding: Rounding) -> ScaledArray[Any]:
    format = scheme.format
    has_convert = JAX.has_dtype(format) and format.bits == 8 and format.signed
    is_usual = scheme.scale_rule == "ceil" and scheme.scale_format in ("float32", "e8m0fnu")
    x = x.astype(jnp.float32)
    if has_convert and is_usual and rounding == "nearest_even" and x.size:
        return _by_convert(x, scheme)
    # `dot_general` is given no key, so the seed is a checksum of the values.
    seed = x.view(jnp.uint32).sum(dtype=jnp.uint32) if rounding == "stochastic" else None
    return quantize(x, scheme, rounding=rounding, seed=seed)


def _by_convert(x: jax.Array, scheme: Scheme) -> ScaledArray[Any]:
    """`quantize` in float arithmetic, with float32 scales. XLA takes subnormal inputs as zero."""
    (count, rows, columns), limit = x.shape, scheme.format.max
    _, height, width = geometry.block_shape(scheme, x.shape)
    if rows % height or columns % width:
        x = jnp.pad(x, [(0, 0), (0, -rows % height), (0, -columns % width)])
    blocks = x.reshape(count, -1, height, x.shape[2] // width, width)
    # As integers, magnitudes keep their order, and no back end's maximum can drop a NaN.
    bits = (blocks.view(jnp.int32) & 0x7FFFFFFF).max((2, 4), keepdims=True)
    if scheme.scale_format == "float32":
        scale = jnp.maximum(_divide(bits.view(jnp.float32), limit), 2.0**-126)
    else:
        exponent = (bits - np.float32(limit).view(np.int32) + 0x7FFFFF) >> 23
        scale = (jnp.maximum(exponent + 127, 1) << 23).view(jnp.float32)
    is_finite = bits < 0x7F800000
    scale = jax.lax.select(bits == 0, jnp.ones_like(scale), scale)
    scale = jnp.where(is_finite, scale, jnp.nan)
    elements = jnp.where(is_finite, jax.lax.clamp(-limit, _divide(blocks, scale), limit), 0)
    data = elements.reshape(x.shape)[:, :rows, :columns].astype(scheme.format.dtype)
    return ScaledArray(data, scale.squeeze((2, 4)), Scheme(scheme.format, scheme.block))


def _divide(x: jax.Array, divisor: Any) -> jax.Array:
    """The barrier keeps XLA from multiplying by a reciprocal, which would round twice."""
    quotient: jax.Array = x / jax.lax.optimization_barrier(
        jnp.broadcast_to(jnp.float32(divisor), x.shape)
    )
    return quotient
