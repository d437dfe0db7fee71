"""Device functions that round to a code, by the method of the C++ header's `Encoder`."""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import INFINITY, SIGN, bits_of, float_of, magnitude_of

# The hardware's conversion of four values into one word. ptxas 12 may take wrong bytes when it
# merges that instruction with later moves of single bytes, as in a transpose. The xor keeps them
# apart: our grids have one axis, so %ctaid.z is 0, but ptxas cannot know that.
_CONVERSION = """{
.reg .b16 low, high;
.reg .b32 codes, zero;
cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
mov.b32 codes, {low, high};
mov.u32 zero, %ctaid.z;
xor.b32 $0, codes, zero;
}"""
_TO_E4M3 = tl.constexpr(_CONVERSION.replace("FORMAT", "e4m3"))
_TO_E5M2 = tl.constexpr(_CONVERSION.replace("FORMAT", "e5m2"))


@triton.jit
def _round_bits(
    bits: tl.tensor,
    negative: tl.tensor,
    random: tl.tensor,
    CAST: tl.constexpr,
    FRACTION: tl.constexpr,
    BIAS: tl.constexpr,
) -> tl.tensor:
    """The code of a finite magnitude, as if the exponent went on and there were a zero."""
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    NORMAL: tl.constexpr = CAST.min_exponent + BIAS
    KEPT: tl.constexpr = CAST.mantissa_bits + 16 * (CAST.rounding == "stochastic")
    exponent = tl.minimum(tl.maximum(bits >> FRACTION, 1), NORMAL)
    aligned = bits - ((exponent - 1) << FRACTION)
    cut = FRACTION - KEPT + NORMAL - exponent
    if not CAST.subnormals:  # the one step below the normal range is that much longer
        gap = tl.where(bits >> FRACTION < NORMAL, CAST.mantissa_bits, 0)
        cut += gap
    cut = tl.minimum(cut, WIDTH - 2)
    if CAST.rounding == "stochastic":
        code = (aligned >> cut) + random >> 16
    else:
        unit = tl.full(bits.shape, 1, bits.dtype) << cut
        if CAST.rounding == "nearest_even" and CAST.zero:
            aligned += (unit >> 1) - 1 + (aligned >> cut & 1)
        elif CAST.rounding == "nearest_even" or CAST.rounding == "nearest_away":
            aligned += unit >> 1
        elif CAST.rounding == "toward_positive" or CAST.rounding == "toward_negative":
            aligned += tl.where(negative == (CAST.rounding == "toward_negative"), unit - 1, 0)
        elif CAST.rounding == "to_odd":  # a format without zero numbers its codes from step 1
            aligned += tl.where((aligned >> cut & 1) == (0 if CAST.zero else 1), unit - 1, 0)
        else:
            tl.static_assert(CAST.rounding == "toward_zero", "unknown rounding")
        code = aligned >> cut
    if not CAST.subnormals:
        code <<= gap
    if WIDTH == 64 and CAST.bits > 16:  # float64's exponents could take it beyond 32 bits
        code = tl.minimum(code, CAST.max_code + 1)
    return code.to(tl.int32)


@triton.jit
def _round_stochastically(bits: tl.tensor, random: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """As `_round_bits`, with the subnormals' share of the work moved to the idle float units."""
    NORMAL: tl.constexpr = CAST.min_exponent + 127 << 23
    above = tl.maximum(bits - NORMAL, 0) >> 7 - CAST.mantissa_bits
    below = float_of(tl.minimum(bits, NORMAL)) * 2.0 ** (
        CAST.mantissa_bits + 16 - CAST.min_exponent
    )
    return above + below.to(tl.int32) + random >> 16


@triton.jit
def _in_integers(
    value: tl.tensor, random: tl.tensor, CAST: tl.constexpr, FINITE: tl.constexpr
) -> tl.tensor:
    if value.dtype == tl.float64:
        top_word = (value.to(tl.int64, bitcast=True) >> 32).to(tl.int32)
    else:
        top_word = bits_of(value)
    negative = top_word < 0
    if value.dtype == tl.float64 or CAST.needs_float64:
        bits = value.to(tl.float64).to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
        code = _round_bits(bits, negative, random, CAST, 52, 1023)
    else:
        bits = magnitude_of(value)
        IS_MODERATE: tl.constexpr = CAST.min_exponent > -100 and CAST.min_exponent < 100
        if CAST.rounding == "stochastic" and IS_MODERATE and CAST.subnormals:
            code = _round_stochastically(bits, random, CAST)
        else:
            code = _round_bits(bits, negative, random, CAST, 23, 127)
    TOP: tl.constexpr = INFINITY if bits.dtype == tl.int32 else 0x7FF << 52

    if not CAST.zero:
        code = tl.maximum(code, 1) - 1
    OVERFLOW: tl.constexpr = CAST.overflow_code
    if CAST.negative_overflow_code == OVERFLOW and CAST.max_code + 1 >= OVERFLOW:
        code = tl.minimum(code, OVERFLOW)
    else:
        overflow = tl.where(negative, CAST.negative_overflow_code, OVERFLOW)
        code = tl.where(code > CAST.max_code, overflow, code)
    if not FINITE:
        code = tl.where(bits == TOP, CAST.infinity_code, code)

    sign = top_word >> 32 - CAST.bits & (SIGN if CAST.bits == 32 else CAST.sign_code)
    if CAST.sign_code == 0:
        code = tl.where(negative & (code != 0) if CAST.zero else negative, CAST.below_code, code)
        code = tl.where(negative & (bits == TOP), CAST.minus_infinity_code, code)
        if not CAST.zero:
            code = tl.where(bits == 0, CAST.below_code, code)
    elif CAST.signs_zero:
        code |= sign
    else:
        code = tl.where(code == 0, 0, code | sign)
    if not FINITE:
        code = tl.where(bits > TOP, CAST.nan_code | (sign if CAST.nan_sign else 0), code)
    return code.to(tl.uint8 if CAST.bits <= 8 else tl.int32)


@triton.jit
def encode_inside(value: tl.tensor, random: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """The fast path: codes of finite float32 values that are in range, or that the cast clips."""
    if CAST.hardware != "":
        PTX: tl.constexpr = _TO_E4M3 if CAST.hardware == "fp8e4nv" else _TO_E5M2
        code = tl.inline_asm_elementwise(
            PTX, "=r,f,f,f,f", [value], tl.uint8, is_pure=False, pack=4
        )
    else:
        code = _in_integers(value, random, CAST, True)
    return code


@triton.jit
def encode_any(value: tl.tensor, random: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """The general path: codes of any float32 or float64 values."""
    return _in_integers(value, random, CAST, False)


@triton.jit
def _philox(
    seed: tl.tensor, counter: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Philox4x32-10, with one multiplication for each product where `tl.philox` takes two."""
    a, b = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    c, d = a * 0, a * 0
    key0, key1 = seed.to(tl.uint32), (seed.to(tl.uint64) >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ key0, (first >> 32).to(tl.uint32) ^ d ^ key1
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        key0 = tl.add(key0, 0x9E3779B9, sanitize_overflow=False)
        key1 = tl.add(key1, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@triton.jit
def generate(
    seed: tl.tensor,
    counter: tl.tensor,
    starts: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The random bits of the `WIDTH` elements that follow each of `starts`, after `counter`.

    If every start is `ALIGNED` to eight elements, each counter is computed once.
    """
    if ALIGNED:
        a, b, c, d = _philox(seed, counter + (starts >> 3) + tl.arange(0, WIDTH // 8))
        words = tl.join(tl.join(a, c), tl.join(b, d))
        halves = tl.join(words & 0xFFFF, words >> 16)
        bits = tl.reshape(halves, (starts.shape[0], starts.shape[1], starts.shape[2], WIDTH))
    else:
        index = starts + tl.arange(0, WIDTH)
        a, b, c, d = _philox(seed, counter + (index >> 3))
        word = tl.where(
            index & 4 == 0, tl.where(index & 2 == 0, a, b), tl.where(index & 2 == 0, c, d)
        )
        bits = tl.where(index & 1 == 0, word & 0xFFFF, word >> 16)
    return bits.to(tl.int32)
