"""Measures blocks, chooses their scales, and spreads those over the elements."""

import struct

from array_api_compat import array_namespace, device

from fp8kit._backends.portable import numbers
from fp8kit._backends.portable.numbers import FLOAT32, Layout, Number, as_type, clip, select
from fp8kit._backends.protocol import Array
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding
from fp8kit._spec.scheme import Scheme, Shape, scale_type, tensor_divisor

ONE, SMALLEST_NORMAL, NAN = 127 << 23, 1 << 23, 0x7FC00000  # float32 words


def _with_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with one axis replaced by these."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def block_maxima(magnitudes: Array, scheme: Scheme) -> Array:
    """Each block's maximum. Magnitudes are float32 bits, which rank Inf and NaN highest."""
    xp, shape, place = array_namespace(magnitudes), tuple(magnitudes.shape), device(magnitudes)
    if 0 in shape:
        return xp.zeros(geometry.scale_shape(scheme, shape), dtype=xp.int32, device=place)
    for axis, size in reversed(list(enumerate(geometry.block_shape(scheme, shape)))):
        if size > 1:
            if short := -shape[axis] % size:
                zeros = xp.zeros(
                    _with_axis(magnitudes.shape, axis, short), dtype=xp.int32, device=place
                )
                magnitudes = xp.concat([magnitudes, zeros], axis=axis)
            blocks = xp.reshape(magnitudes, _with_axis(magnitudes.shape, axis, -1, size))
            magnitudes = xp.max(blocks, axis=axis + 1)
    return magnitudes


def spread(scales: Number, scheme: Scheme, shape: Shape) -> Number:
    """Each element's scale, in a shape that broadcasts to the elements'."""
    xp = array_namespace(scales.exponent)

    def repeated(field: Array) -> Array:
        for axis, size in enumerate(geometry.block_shape(scheme, shape)):
            if size > 1 and (count := field.shape[axis]) > 1:
                now = tuple(field.shape)
                field = xp.reshape(field, _with_axis(now, axis, count, 1))
                field = xp.broadcast_to(field, _with_axis(now, axis, count, size))
                field = xp.reshape(field, _with_axis(now, axis, count * size))
                field = field[(slice(None),) * axis + (slice(shape[axis]), ...)]
        return field

    return Number(*map(repeated, scales[:-1]))  # a scale has no tail


def times(scales: Number, tensor_scale: Number | None) -> Number:
    """Values of at most eight significant bits times a tensor scale, in float32."""
    return numbers.to_float32(numbers.multiply(scales, tensor_scale)) if tensor_scale else scales


def choose_tensor_scale(amax: Array, scheme: Scheme) -> Array:
    """The bits of the tensor scale, from those of each block's largest magnitude."""
    xp = array_namespace(amax)
    finite = xp.reshape(select(amax > FLOAT32.max_code, 0, amax), (-1,))
    zero = xp.zeros((1,), dtype=xp.int32, device=device(amax))
    top = xp.max(xp.concat([finite, zero]), keepdims=True)
    divisor = numbers.unpack(
        zero + int.from_bytes(struct.pack(">f", tensor_divisor(scheme))), FLOAT32
    )
    scale = numbers.pack(numbers.divide(numbers.unpack(top, FLOAT32), divisor), FLOAT32)
    return select(top == 0, ONE, clip(scale, SMALLEST_NORMAL, FLOAT32.max_code))


def choose(amax: Array, scheme: Scheme, tensor_scale: Number | None = None) -> Array:
    """Each block's scale as it is stored, from the float32 bits of its largest magnitude."""
    xp, format = array_namespace(amax), scheme.format
    largest = numbers.unpack(amax, FLOAT32)
    limit = numbers.unpack(xp.full_like(amax, format._max_code), Layout.of(format))
    if scale_type(scheme).powers_of_two:
        exponent = largest.exponent - limit.exponent
        if scheme.scale_rule != "floor":
            exponent = exponent + as_type(largest.significand > limit.significand)
        code = select(amax == 0, 127, clip(exponent + 127, 0, 254))
        return select(amax > FLOAT32.max_code, 255, code)
    scale = numbers.pack(numbers.divide(largest, times(limit, tensor_scale)), FLOAT32)
    scale = select(amax == 0, ONE, clip(scale, SMALLEST_NORMAL, FLOAT32.max_code))
    rounding: Rounding = "nearest_even" if scheme.scale_rule == "nearest" else "toward_positive"
    return round_scales(select(amax > FLOAT32.max_code, NAN, scale), scheme, rounding)


def round_scales(scale: Array, scheme: Scheme, rounding: Rounding = "toward_positive") -> Array:
    """Round float32 bits to the scale's type. All but positive, finite values give NaN."""
    valid = (scale > 0) & (scale <= FLOAT32.max_code)
    number = numbers.unpack(select(valid, scale, NAN), FLOAT32)
    layout = Layout.of(scale_type(scheme).element)
    if isinstance(scale_type(scheme).element, str):
        return numbers.pack(number, layout, clamp=True, rounding=rounding)
    least = 1 << layout.mantissa_bits if scale_type(scheme).is_narrow else 0  # the least normal one
    code = numbers.round_magnitude(number, layout, rounding)
    return select(valid, clip(code, least, layout.max_code), layout.max_code + 1)
