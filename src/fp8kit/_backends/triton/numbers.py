"""Device functions that read and write numbers of every type. Memory is seen as integer words.

A GPU's conversions and arithmetic drop the sign of NaN, so signs are moved as bits.
"""

import triton
import triton.language as tl

SIGN = tl.constexpr(-0x80000000)
INFINITY = tl.constexpr(0x7F800000)
QUIET_NAN = tl.constexpr(0x7FC00000)
MAX = tl.constexpr(0x7F7FFFFF)


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_of(value: tl.tensor) -> tl.tensor:
    """The bits of the absolute value. As integers, they rank Inf and NaN above all else."""
    return bits_of(value) & 0x7FFFFFFF


@triton.jit
def with_sign(magnitude: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """The float32 with these bits and the top bit of `signed`."""
    return float_of(magnitude | signed & SIGN)


@triton.jit
def largest(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The `magnitude_of` the largest value along an axis, or of all."""
    return tl.max(magnitude_of(values), axis, keep_dims=axis is not None)


@triton.jit
def decode(code: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The float32 value of a code, or NaN if it has more bits than its format."""
    if TYPE.bits > 8:
        return _decode_wide(code, TYPE)
    SHIFT: tl.constexpr = 23 - TYPE.mantissa_bits
    return _from_fields(code, code << SHIFT & 255 - TYPE.sign_code << SHIFT, TYPE)


@triton.jit
def _decode_wide(code: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`code` is an int32, of which the high half is ignored for a format of up to 16 bits."""
    if TYPE.bits <= 16:
        code &= 0xFFFF
    MAGNITUDES: tl.constexpr = TYPE.sign_code if TYPE.sign_code else 1 << TYPE.bits
    value = _from_fields(code, (code & MAGNITUDES - 1) << 23 - TYPE.mantissa_bits, TYPE)
    if TYPE.bits < 32:
        value = float_of(tl.where(code >> TYPE.bits != 0, QUIET_NAN, bits_of(value)))
    return value


@triton.jit
def _from_fields(code: tl.tensor, fields: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The value of a code whose exponent and mantissa `fields` have been moved to float32's."""
    SHIFT: tl.constexpr = 23 - TYPE.mantissa_bits
    if not TYPE.subnormals:
        fields = tl.where(fields < 1 << 23, 0, fields)
    # float32's subnormals stand in for the format's, and the product is exact.
    value = float_of(fields if TYPE.zero else tl.maximum(fields, 1 << 22)) * TYPE.rebias
    if TYPE.rebias_rest != 1.0:
        value *= TYPE.rebias_rest
    if TYPE.max_code >> TYPE.mantissa_bits == 255:  # which float32 would take for Inf or NaN
        value = tl.where(fields < INFINITY, value, float_of(fields - (1 << 23)) * (2 * TYPE.rebias))
    bits = tl.where(fields > TYPE.max_code << SHIFT, QUIET_NAN, bits_of(value))
    if TYPE.infinity:
        bits = tl.where(fields == TYPE.max_code + 1 << SHIFT, INFINITY, bits)
    if TYPE.lone_nan:
        bits = tl.where(code == TYPE.sign_code, QUIET_NAN, bits)
        if not TYPE.subnormals:  # there is no -0
            code = tl.where(bits == 0, 0, code)
    return with_sign(bits, code << 32 - TYPE.bits) if TYPE.sign_code else float_of(bits)


@triton.jit
def read(word: tl.tensor, TYPE: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """A word's value: float32, or float64 if it must be `EXACT` and float32 would round it."""
    if TYPE.name == "code":
        value = decode(word.to(tl.int32), TYPE)
    elif TYPE.name == "float16":
        value = word.to(tl.float16, bitcast=True).to(tl.float32)
        value = with_sign(magnitude_of(value), word.to(tl.int32))
    elif TYPE.name == "bfloat16":
        value = float_of(word.to(tl.int32) << 16)
    elif TYPE.name == "float32":
        value = float_of(word)
    elif TYPE.name == "float64":
        value = word.to(tl.float64, bitcast=True)
        if not EXACT:
            bits = magnitude_of(value.to(tl.float32))
            bits = tl.where(word >> 52 & 0x7FF == 0x7FF, bits, tl.minimum(bits, MAX))
            value = with_sign(bits, (word >> 32).to(tl.int32))
    elif TYPE.name == "bool":
        value = (word != 0).to(tl.float32)
    elif not EXACT or word.dtype.primitive_bitwidth <= 16:
        value = word.to(tl.float32)
    elif word.dtype.primitive_bitwidth == 32:
        value = word.to(tl.float64)
    else:
        # Bits that float64 cannot hold become one set bit, which rounds as they would.
        sticky = (word >> 11 | (word & 0x7FF != 0).to(word.dtype)) << 11
        value = word.to(tl.float64)
        value = tl.where(tl.abs(value) < 2.0**53, value, sticky.to(tl.float64))
    return value


@triton.jit
def write(value: tl.tensor, TYPE: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """The word of the nearest value of a wide float type. A NaN must be `QUIET_NAN`, with any sign.

    `EXACT` promises that bfloat16 holds the values.
    """
    bits = bits_of(value)
    if TYPE.name == "float32":
        word = bits
    elif TYPE.name == "bfloat16":
        word = ((bits if EXACT else bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16)
    elif TYPE.name == "float16":
        half = value.to(tl.float16).to(tl.int16, bitcast=True)
        nan = (bits >> 16 | 0x7E00) & 0xFE00
        word = tl.where(magnitude_of(value) > INFINITY, nan.to(tl.int16), half)
    else:
        tl.static_assert(TYPE.name == "float64", "only wide floats can be written")
        double = value.to(tl.float64).to(tl.int64, bitcast=True)
        word = tl.where(
            magnitude_of(value) > INFINITY, (bits | 0x380000).to(tl.int64) << 32, double
        )
    return word
