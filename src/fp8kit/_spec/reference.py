"""The numerical contract of `docs/numerics.md`, one value at a time, in exact arithmetic.

It is slow on purpose, and shares no method with the back ends that are tested against it.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import assert_never

from fp8kit._spec.accumulator import Accumulator
from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme

Number = float | Fraction

# Significant bits, smallest positive value and largest finite value.
_FLOATS = {
    "float16": (11, 2.0**-24, 65504.0),
    "bfloat16": (8, 2.0**-133, 2.0**128 - 2.0**120),
    "float32": (24, 2.0**-149, 2.0**128 - 2.0**104),
}


def encode(
    value: Number,
    format: Format,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    random: int = 0,
    max_code: int | None = None,
) -> int:
    """The code of a value. `random` is 16 bits, and `max_code` lowers the format's max."""
    max_code = format._max_code if max_code is None else max_code
    negative = math.copysign(1, value) < 0 if isinstance(value, float) else value < 0
    sign = format._sign_code if negative else 0
    nan = format._nan_code | sign
    nonfinite = (format._max_code + 1) | sign if format.infinity else nan
    if format.nan is None:
        nonfinite = max_code | sign

    if value != value:
        if format.nan is None:
            raise ValueError(f"{format.name} has no NaN")
        return nan
    if overflow == "infinity" and not format.infinity:
        nonfinite = max_code | sign
    if not format.signed and (value < 0 or (value == 0 and not format.zero)):
        return nan if _is_nan_below(value, format, rounding, overflow, random) else 0
    if abs(value) == math.inf:
        return max_code | sign if overflow == "saturate" else nonfinite

    code = _round_magnitude(max(value, -value), negative, format, rounding, random)
    if code > max_code:
        # To odd, a value beyond the max stays there if the max is odd.
        stays = format._max_code % 2 if rounding == "to_odd" else _is_inward(rounding, negative)
        if overflow in ("nonfinite", "infinity") and not stays:
            return nonfinite
        code = max_code
    return 0 if code == 0 and format.nan == "negative_zero" else code | sign


def _is_nan_below(
    value: Number, format: Format, rounding: Rounding, overflow: Overflow, random: int
) -> bool:
    """Whether a value below an unsigned format's range gives NaN, and not the lowest value."""
    marks = overflow in ("nonfinite", "infinity")
    if not format.zero:
        return marks or (overflow == "propagate" and value == -math.inf)
    if not marks or value == -math.inf:
        return marks
    vanishes = _round_magnitude(-value, True, format, rounding, random) == 0
    return not (vanishes or _is_inward(rounding, True))


def _is_inward(rounding: Rounding, negative: bool) -> bool:
    """Whether a value of this sign always goes toward zero."""
    if rounding in ("toward_positive", "toward_negative"):
        return negative == (rounding == "toward_positive")
    if rounding in ("toward_zero", "nearest_even", "nearest_away", "stochastic", "to_odd"):
        return rounding == "toward_zero"
    assert_never(rounding)


def _round_magnitude(
    magnitude: Number, negative: bool, format: Format, rounding: Rounding, random: int
) -> int:
    """A code of at most one above the max's, as if the exponent went on."""
    below = bisect.bisect_right(range(format._max_code + 2), magnitude, key=format._magnitude) - 1
    if below < 0:  # under the lowest value of a format without zero
        return 0
    if below > format._max_code:
        return below
    above, low = below + 1, format._magnitude(below)
    if low == 0:  # which several codes stand for, without subnormals
        below = 0
    position = (Fraction(magnitude) - Fraction(low)) / Fraction(format._magnitude(above) - low)
    match rounding:
        case "nearest_even":
            up = 2 * position > 1 or (2 * position == 1 and (below % 2 == 1 or not format.zero))
        case "nearest_away":
            up = 2 * position >= 1
        case "toward_zero" | "toward_positive" | "toward_negative":
            up = position > 0 and not _is_inward(rounding, negative)
        case "stochastic":
            up = math.floor(position * 65536) + random >= 65536
        case "to_odd":
            up = position > 0 and below % 2 == 0
        case _:
            assert_never(rounding)
    return above if up else below


def accumulate(
    a: Sequence[float], b: Sequence[float], accumulator: Accumulator, initial: float = 0.0
) -> float:
    """The running sum of the products of two equally long lines of float32 values."""
    format, total = accumulator.format, initial
    products = [x * y for x, y in zip(a, b, strict=True)]  # exact in float64
    for start in range(0, len(products), accumulator.group):
        terms = [total, *products[start : start + accumulator.group]]
        exact = sum(map(Fraction, terms)) if all(map(math.isfinite, terms)) else sum(terms)
        if exact != exact:
            return math.nan
        total = format._value(encode(exact, format, accumulator.rounding))
    return total


def random_bits(seed: int, index: int) -> int:
    """The 16 random bits of element `index`: a half word of Philox4x32-10."""
    word = 1 << 32
    counter = [index // 8 % word, index // 8 // word, 0, 0]
    key = [seed % word, seed // word]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], word)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], word)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word]
    return counter[index % 8 // 2] >> 16 * (index % 2) & 0xFFFF


def _floor_log2(value: Fraction) -> int:
    estimate = value.numerator.bit_length() - value.denominator.bit_length()
    return estimate - (value < Fraction(2) ** estimate)


def to_float(value: Number, dtype: str = "float32", *, up: bool = False) -> float:
    """The nearest value of a float type, or the next one away from zero. Finite stays finite."""
    if value == 0 or value != value or abs(value) == math.inf:
        return float(value)
    precision, smallest, largest = _FLOATS[dtype]
    magnitude = abs(Fraction(value))
    spacing = max(Fraction(2) ** (_floor_log2(magnitude) + 1 - precision), Fraction(smallest))
    steps = math.ceil(magnitude / spacing) if up else round(magnitude / spacing)
    return math.copysign(min(steps * spacing, Fraction(largest)), -1 if value < 0 else 1)


def round_scale(scale: Number, scale_format: str) -> float:
    """A positive scale, rounded up to a scale format and kept inside its range."""
    if scale_format == "e4m3fn":
        return _in_e4m3(scale, "toward_positive")
    if scale_format != "e8m0fnu":
        return to_float(scale, scale_format, up=True)
    exponent = -_floor_log2(1 / Fraction(scale))
    return math.ldexp(1, min(max(exponent, -127), 127))


def _in_e4m3(scale: Number, rounding: Rounding) -> float:
    format = Format.of("e4m3fn")
    return float(format.values[encode(max(scale, 2.0**-6), format, rounding, "saturate")])


def tensor_scale(blocks: Sequence[Sequence[Number]], scheme: Scheme) -> float:
    """The tensor scale of an array, given its blocks."""
    rounded = ([abs(to_float(value)) for value in block] for block in blocks)
    amax = max((max(b, default=0) for b in rounded if all(map(math.isfinite, b))), default=0)
    top = Fraction(scheme.format.max) * (256 if scheme.scale_rule == "search" else 448)
    return max(to_float(Fraction(amax) / top), 2.0**-126) if amax else 1.0


def multiplier(scale: float, tensor_scale: float = 1.0) -> float:
    """What a block's elements are multiplied by."""
    return to_float(scale * tensor_scale)  # exact in float64, then rounded


def block_scale(
    block: Sequence[Number],
    scheme: Scheme,
    tensor_scale: float = 1.0,
    importance: Sequence[float] | None = None,
) -> float:
    """The scale of one block. Its elements are in C order, with zeros where it is partial."""
    values = [to_float(value) for value in block]
    plain = _plain_scale(values, scheme, tensor_scale)
    if scheme.scale_rule != "search" or math.isnan(plain):
        return plain
    weights = [1.0] * len(values) if importance is None else list(map(to_float, importance))

    def error(scale: float) -> float:
        return _squared_error(values, weights, multiplier(scale, tensor_scale), scheme.format)

    return min(_candidates(plain, scheme.scale_format), key=error)  # the first of equals


def _candidates(plain: float, scale_format: str) -> list[float]:
    if scale_format == "e8m0fnu":
        return [max(plain / 2**step, 2.0**-127) for step in range(3)]
    if scale_format == "e4m3fn":
        format = Format.of("e4m3fn")
        codes = (encode(plain, format) + step for step in (0, -1, -2, 1, 2, 3, 4, 5, 6))
        return [float(format.values[min(max(code, 8), 126)]) for code in codes]
    return [round_scale(to_float(plain * (1 + step / 32)), scale_format) for step in range(32)]


def _squared_error(
    values: list[float], weights: list[float], scale: float, format: Format
) -> float:
    def single(value: Number) -> float:
        return math.inf if max(value, -value) >= 2**128 - 2**103 else to_float(value)

    total = 0.0
    for start in range(0, len(values), 128):
        run = 0.0
        for value, weight in zip(values[start:], weights[start : start + 128], strict=False):
            quotient = single(abs(Fraction(value)) / Fraction(scale))
            nearest = float(format.values[encode(quotient, format, overflow="saturate")])
            term = single(single(single(quotient - nearest) ** 2) * weight)
            run = (
                single(Fraction(run) + Fraction(term)) if math.isfinite(run + term) else run + term
            )
        total += run
    return total * (scale * scale)


def _plain_scale(values: list[float], scheme: Scheme, tensor_scale: float) -> float:
    if not all(map(math.isfinite, values)):
        return math.nan
    amax, limit = Fraction(max(map(abs, values), default=0)), Fraction(scheme.format.max)
    if amax == 0:
        return 1.0
    if scheme.scale_format == "e4m3fn":
        wanted = to_float(amax / Fraction(multiplier(scheme.format.max, tensor_scale)))
        return _in_e4m3(
            wanted, "toward_positive" if scheme.scale_rule == "ceil" else "nearest_even"
        )
    if scheme.scale_format != "e8m0fnu":
        return round_scale(max(to_float(amax / limit), 2.0**-126), scheme.scale_format)
    if scheme.scale_rule != "floor":
        return round_scale(amax / limit, "e8m0fnu")
    return round_scale(Fraction(2) ** (_floor_log2(amax) - _floor_log2(limit)), "e8m0fnu")


def quantize(
    value: Number,
    scale: float,
    format: Format,
    rounding: Rounding = "nearest_even",
    random: int = 0,
) -> int:
    """The code of one element under its block's `multiplier`."""
    if math.isnan(scale):
        return 0
    quotient = to_float(value)
    if math.isfinite(quotient) and quotient != 0:
        quotient = to_float(Fraction(quotient) / Fraction(scale))
    return encode(quotient, format, rounding, "propagate", random)


def dequantize(code: int, scale: float, format: Format, dtype: str = "float32") -> float:
    """The value of one element under its block's `multiplier`."""
    product = to_float(float(format.values[code]) * scale)  # exact in float64, then rounded
    if math.isnan(product):
        return math.nan
    return product if dtype == "float64" else to_float(product, dtype)
