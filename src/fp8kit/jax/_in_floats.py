"""`quantize` and `dequantize` of a matrix in float arithmetic, which XLA compiles quickly.

The elements are the verbs' own, except that XLA takes subnormals as zero. So no scale is let fall
below float32's smallest normal value. Scales are kept as float32, with any tensor scale folded in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8kit._backends.libraries.jax import JAX
from fp8kit._backends.portable import philox
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type, tensor_divisor

_SMALLEST_NORMAL, _LARGEST = 2.0**-126, float(np.finfo(np.float32).max)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # float32 words
_SCALES = ("float32", "ceil"), ("e8m0fnu", "ceil"), ("e4m3fn", "ceil"), ("e4m3fn", "nearest")


def can_quantize(scheme: Scheme, rounding: Rounding) -> bool:
    """Whether `quantize` below takes this scheme and rounding."""
    return (
        JAX.has_dtype(scheme.format)
        and scheme.format.signed
        and (scheme.scale_format, scheme.scale_rule) in _SCALES
        and rounding in ("nearest_even", "stochastic")
    )


@functools.partial(jax.jit, static_argnames="scheme")
def quantize(x: jax.Array, scheme: Scheme, seed: jax.Array | None) -> ScaledArray[Any]:
    """Rounds stochastically if there is a seed, and otherwise to nearest even."""
    format, block = scheme.format, geometry.block_shape(scheme, x.shape)
    blocks = _in_blocks(x, *block)
    # As integers, magnitudes keep their order, and no back end's maximum can drop a NaN.
    amax = (blocks.view(jnp.int32) & _MAGNITUDE).max((1, 3), keepdims=True)
    is_finite = amax < _INFINITY
    scale = jnp.where(is_finite, _scales(amax, scheme), jnp.nan)
    quotients = jnp.clip(_divide(blocks, scale), -format.max, format.max)
    elements = _as_matrix(jnp.where(is_finite, quotients, 0), *x.shape)
    if seed is not None:
        random = philox.random_bits(jnp.stack([seed, seed * 0]).view(jnp.int32), 0, x, _loop)
        elements = _rounded(
            elements, format, lambda steps: (steps * 2**16).astype(jnp.int32) + random >> 16
        )
    elif format.bits < 8:  # these are widened again, and XLA may drop such a pair of conversions
        elements = _rounded(elements, format, jnp.rint)
    data = elements.astype(format.dtype)
    return ScaledArray(data, scale.squeeze((1, 3)), Scheme(format, scheme.block))


def can_dequantize(x: Any) -> bool:
    """Whether x is in the form that `quantize` above gives."""
    return (
        isinstance(x, ScaledArray)
        and JAX.has_dtype(x.scheme.format)
        and x.scheme.format.signed
        and x.scheme.scale_format == "float32"
        and x.data.size > 0
    )


def dequantize(x: ScaledArray[Any]) -> jax.Array:
    """The values, in float32."""
    blocks = _in_blocks(x.data.astype(jnp.float32), *geometry.block_shape(x.scheme, x.shape))
    values = jnp.clip(blocks * x.scale[:, None, :, None], -_LARGEST, _LARGEST)
    return _as_matrix(values, *x.shape)


def _in_blocks(x: jax.Array, height: int, width: int) -> jax.Array:
    """x as (blocks down, height, blocks across, width), filled up with zeros."""
    rows, columns = x.shape
    if rows % height or columns % width:
        x = jnp.pad(x, [(0, -rows % height), (0, -columns % width)])
    return x.reshape(-1, height, x.shape[1] // width, width)


def _as_matrix(blocks: jax.Array, rows: int, columns: int) -> jax.Array:
    return blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)[:rows, :columns]


def _scales(amax: jax.Array, scheme: Scheme) -> jax.Array:
    """Each finite block's scale, from the bits of its largest magnitude."""
    limit, largest = scheme.format.max, amax.view(jnp.float32)
    if scheme.scale_format == "e4m3fn":
        return _two_level_scales(amax, scheme)
    if scheme.scale_format == "float32":
        scale = jnp.maximum(_divide(largest, limit), _SMALLEST_NORMAL)
    else:
        exponent = (amax - np.float32(limit).view(np.int32) + 0x7FFFFF) >> 23
        scale = _power_of_two(jnp.maximum(exponent, -126))
    return jnp.where(amax == 0, 1, scale)


def _two_level_scales(amax: jax.Array, scheme: Scheme) -> jax.Array:
    """Each block's 8-bit scale, times the tensor's if there is one."""
    format, tensor_scale = scale_type(scheme).element, jnp.float32(1)
    assert isinstance(format, Format)
    if scheme.tensor_scale:
        top = jnp.where(amax < _INFINITY, amax, 0).max()
        wanted = _divide(top.view(jnp.float32), tensor_divisor(scheme))
        tensor_scale = jnp.where(top == 0, 1, jnp.maximum(wanted, _SMALLEST_NORMAL))
    wanted = _divide(amax.view(jnp.float32), scheme.format.max * tensor_scale)
    wanted = jnp.clip(wanted, 2.0 ** (1 - format.bias), format.max)
    scale = _rounded(wanted, format, jnp.rint if scheme.scale_rule == "nearest" else jnp.ceil)
    return jnp.maximum(jnp.where(amax == 0, 1, scale) * tensor_scale, _SMALLEST_NORMAL)


def _rounded(x: jax.Array, format: Format, to_whole: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """x on the format's grid. `to_whole` rounds a magnitude that is counted in the grid's steps."""
    exponent = (x.view(jnp.int32) >> 23 & 0xFF) - 127
    place = jnp.maximum(exponent, 1 - format.bias) - format.mantissa_bits
    steps = to_whole(jnp.abs(x) * _power_of_two(-place)).astype(jnp.float32)
    return jnp.copysign(steps * _power_of_two(place), x)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return (exponent + 127 << 23).view(jnp.float32)


def _divide(x: jax.Array, divisor: Any) -> jax.Array:
    """The barrier keeps XLA from multiplying by a reciprocal, which would round twice."""
    quotient: jax.Array = x / jax.lax.optimization_barrier(
        jnp.broadcast_to(jnp.float32(divisor), x.shape)
    )
    return quotient


def _loop(count: int, step: Callable[[Any], Any], state: Any) -> Any:
    """Takes the steps in a loop of the program, so that only one of them is compiled."""
    # Under `shard_map`, all of the state must vary between devices from the start, if any does.
    zero = 0 * sum(words[:1] for words in state)
    start = tuple(words + zero for words in state)
    return jax.lax.fori_loop(0, count, lambda _, state: step(state), start)
