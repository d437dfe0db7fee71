"""Device functions that choose scales and apply them."""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import (
    INFINITY,
    MAX,
    QUIET_NAN,
    bits_of,
    float_of,
    largest,
    magnitude_of,
    with_sign,
    write,
)


@triton.jit
def choose(amax: tl.tensor, SCALING: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Each block's scale as it is stored, from the float32 bits of its largest magnitude."""
    if TYPE.powers_of_two:
        normalised = tl.where(amax < 1 << 23, bits_of(amax.to(tl.float32)) - (149 << 23), amax)
        code = (normalised >> 23) - SCALING.max_exponent + 127
        if SCALING.ceil:
            code += (normalised & 0x7FFFFF > SCALING.max_fraction).to(tl.int32)
        code = tl.where(amax == 0, 127, tl.minimum(tl.maximum(code, 0), 254))
        word = tl.where(amax > MAX, 255, code).to(tl.uint8)
    else:
        limit = float_of(tl.full(amax.shape, SCALING.max_bits, tl.int32))
        bits = bits_of(tl.div_rn(float_of(tl.minimum(amax, MAX)), limit))
        bits = tl.minimum(tl.maximum(bits, SCALING.least_bits), MAX)
        if TYPE.name == "bfloat16":
            bits = tl.minimum(bits + 0xFFFF, MAX) >> 16 << 16
        elif TYPE.name == "float16":
            half = float_of(tl.minimum(bits, TYPE.limit)).to(tl.float16)
            step = (bits_of(half.to(tl.float32)) < bits).to(tl.int16)
            up = tl.minimum(half.to(tl.int16, bitcast=True) + step, TYPE.max_code).to(tl.int16)
            bits = bits_of(up.to(tl.float16, bitcast=True).to(tl.float32))
        bits = tl.where(amax > MAX, QUIET_NAN, tl.where(amax == 0, 127 << 23, bits))
        word = write(float_of(bits), TYPE, True)
    return word


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(value.shape, 1, tl.float32), value)


@triton.jit
def prepare_division(scale: tl.tensor, TYPE: tl.constexpr, FUSED: tl.constexpr) -> tl.tuple:
    """The three numbers that `divide_by` needs of each scale, where it needs that many."""
    if TYPE.powers_of_two:  # the reciprocal of a power of two is exact
        divisor = _reciprocal(scale), scale, scale
    elif FUSED:
        # Both sides are scaled so that nothing underflows. The signs are such that -0 stays -0.
        power = float_of((254 << 23) - (bits_of(scale) & INFINITY))
        divisor = scale * power, _reciprocal(scale * power) * -1.0, power * -1.0
    else:
        divisor = scale, scale, scale
    return divisor


@triton.jit
def divide_by(
    value: tl.tensor, divisor: tl.tuple, TYPE: tl.constexpr, FUSED: tl.constexpr
) -> tl.tensor:
    """The correctly rounded quotient, which `/` is not.

    `FUSED` is three times as fast. It needs a normal scale and a finite quotient, and of a quotient
    below 2^-100 it gets only the sign and the smallness right.
    """
    first = tl.broadcast_to(divisor[0], value.shape)
    if TYPE.powers_of_two:
        quotient = value * first
    elif FUSED:
        # With a correctly rounded reciprocal, one correction gives the correctly rounded quotient.
        minus_reciprocal, minus_dividend = (
            tl.broadcast_to(divisor[1], value.shape),
            value * divisor[2],
        )
        estimate = minus_dividend * minus_reciprocal
        quotient = tl.fma(tl.fma(first, estimate, minus_dividend), minus_reciprocal, estimate)
    else:
        quotient = tl.div_rn(value, first)
    return quotient


@triton.jit
def keep_finite(quotient: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Clamp the quotient of a finite value, which a given scale can push past float32's max."""
    clamped = with_sign(tl.minimum(magnitude_of(quotient), MAX), bits_of(value))
    return tl.where(magnitude_of(value) > MAX, value, clamped)


@triton.jit
def multiply(value: tl.tensor, scale: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Dequantize. Finite factors give a product clamped to `TYPE`, and every NaN is positive."""
    product = value * scale
    if largest(product, None) > TYPE.limit:
        bits = magnitude_of(product)
        finite = tl.maximum(magnitude_of(value), magnitude_of(scale)) <= MAX
        clamped = tl.where(finite, tl.minimum(bits, TYPE.limit), bits) | bits_of(product) ^ bits
        product = float_of(tl.where(bits > INFINITY, QUIET_NAN, clamped))
    return product
