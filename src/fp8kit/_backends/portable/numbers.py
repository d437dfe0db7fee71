"""Numbers of every type as int32 fields, and exact arithmetic on those.

Nothing rests on a device's floats, which may flush subnormals or divide approximately. Nor are
64-bit or unsigned integers needed: JAX lacks the first by default, and torch the second.
"""

from typing import NamedTuple, assert_never

from array_api_compat import array_namespace

from fp8kit._backends.protocol import Array
from fp8kit._spec.cast import Rounding
from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.format import Format

TOP = 29  # the place of a significand's leading bit


class Layout(NamedTuple):
    """The bit fields of a format, or of a float type of up to 32 bits."""

    bits: int
    mantissa_bits: int
    bias: int
    max_code: int
    signed: bool = True
    infinity: bool = True
    zero: bool = True
    lone_nan: bool = False  # the only NaN has the code of -0
    subnormals: bool = True

    @staticmethod
    def of(element: Element) -> "Layout":
        if not isinstance(element, Format):
            wide = FLOATS[element]
            return Layout(wide.bits, wide.mantissa_bits, wide.bias, wide.max_code)
        fields = element.bits, element.mantissa_bits, element.bias, element._max_code
        facts = element.signed, element.infinity, element.zero, element.nan == "negative_zero"
        return Layout(*fields, *facts, element.subnormals)


FLOAT32 = Layout.of("float32")


class Number(NamedTuple):
    """`significand * 2**(exponent - TOP)`, unless it is infinite or NaN.

    The significand is 0, or has its leading bit at `TOP`. Its last bit is set if any was lost.
    `tail` has the true bit at that last place and the 15 below it, for stochastic rounding.
    """

    negative: Array
    exponent: Array
    significand: Array
    infinite: Array
    nan: Array
    tail: Array | int = 0

    @property
    def is_zero(self) -> Array:
        return (self.significand == 0) & ~self.infinite & ~self.nan


def select(condition: Array, if_true: Array | int, if_false: Array | int) -> Array:
    """`where`, of which at least one branch is an array."""
    return array_namespace(condition).where(condition, if_true, if_false)


def clip(x: Array, low: int, high: int) -> Array:
    return select(x < low, low, select(x > high, high, x))


def as_type(x: Array, name: str = "int32") -> Array:
    xp = array_namespace(x)
    return xp.astype(x, getattr(xp, name))


def _drop_low_bits(wide: Array, dropped: int) -> Array:
    """An unsigned right shift that sets the last bit (the sticky bit) if any set bit is lost."""
    kept = as_type(wide >> dropped) & (2 << TOP) - 1
    return kept | as_type(wide & (1 << dropped) - 1 != 0)


def _tail(wide: Array, dropped: int) -> Array:
    """The `Number.tail` of a significand that loses this many bits."""
    return as_type(wide >> dropped - 15 if dropped >= 15 else wide << 15 - dropped) & 0xFFFF


def _left_aligned(word: Array, width: int, used: int) -> tuple[Array, Array]:
    """A word of at most `used` bits, shifted until bit `width - 1` is set, and that bit's place."""
    word, place = word << width - used, array_namespace(word).full_like(as_type(word), used - 1)
    for power in reversed(range((used - 1).bit_length())):
        step = 1 << power
        empty = word >> width - step == 0
        word, place = select(empty, word << step, word), select(empty, place - step, place)
    return word, place


def unpack(code: Array, layout: Layout) -> Number:
    """The number that a code stands for, or NaN if it has more bits than its layout."""
    width, fraction_bits = layout.bits - layout.signed, layout.mantissa_bits
    magnitude = code & (1 << width) - 1
    negative = code >> width & int(layout.signed) != 0
    field, digits = magnitude >> fraction_bits, magnitude & (1 << fraction_bits) - 1
    subnormal = field < int(layout.zero)
    raised, place = _left_aligned(digits, TOP + 1, max(fraction_bits, 1))
    nan = magnitude > layout.max_code + layout.infinity
    if layout.lone_nan:
        nan = code == 1 << width
    if not layout.subnormals:
        raised = raised * 0
        negative = negative & (nan | ~subnormal) if layout.lone_nan else negative
    if layout.bits not in (8, 16, 32):
        nan = nan | (code >> layout.bits != 0)
    return Number(
        negative,
        select(subnormal, place + (1 - fraction_bits), field) - layout.bias,
        select(subnormal, raised, (digits | 1 << fraction_bits) << TOP - fraction_bits),
        (magnitude > layout.max_code) & ~nan,
        nan,
    )


def unpack_float64(word: Array) -> Number:
    """The number in a float64's bits. A subnormal is only kept tiny, as no target can hold it."""
    field, magnitude = as_type(word >> 52) & 0x7FF, word & (1 << 63) - 1
    significand = select(magnitude == 0, 0, _drop_low_bits(word, 52 - TOP) | 1 << TOP)
    nan = magnitude > 0x7FF << 52
    infinite = (field == 0x7FF) & ~nan
    return Number(word < 0, field - 1023, significand, infinite, nan, _tail(word, 52 - TOP))


def unpack_integer(word: Array, width: int, signed: bool) -> Number:
    """The number that an int32 or int64 word holds."""
    never = word != word
    negative = word < 0 if signed else never
    raised, place = _left_aligned(select(negative, -word, word), width, width)
    dropped = width - 1 - TOP
    significand = _drop_low_bits(raised, dropped)
    return Number(negative, place, significand, never, never, _tail(raised, dropped))


def round_magnitude(
    x: Number, layout: Layout, rounding: Rounding, random: Array | None = None
) -> Array:
    """The code of a finite magnitude. Every overflow gives some code above the max."""
    lowest, fraction_bits = layout.zero - layout.bias, layout.mantissa_bits
    highest = (layout.max_code >> fraction_bits) - layout.bias
    exponent = clip(x.exponent, lowest, max(lowest, highest))
    cut = TOP - fraction_bits + exponent - x.exponent
    significand = x.significand
    if not layout.subnormals:  # the one step below the normal range is that much longer
        gap = as_type(x.exponent < lowest) * fraction_bits
        cut = cut + gap
    if rounding == "stochastic" and fraction_bits + 16 < TOP:
        steps = (significand >> clip(cut - 16, 0, 31)) + random >> 16
    elif rounding == "stochastic":
        with_tail = significand >> 1 << clip(17 - cut, 0, 16) | x.tail >> clip(cut - 1, 0, 16)
        fraction = select(cut > 16, significand >> clip(cut - 16, 0, 31), with_tail) & 0xFFFF
        steps = (significand >> clip(cut, 0, 31)) + (fraction + random >> 16)
    else:
        # Far below the lowest value, all that counts is whether anything is there.
        significand = select(cut > TOP + 1, as_type(significand != 0), significand)
        cut = clip(cut, 1, TOP + 1)
        steps, unit = significand >> cut, 1 << cut
        rest = significand & unit - 1
        if rounding == "to_odd" or (rounding == "nearest_even" and layout.zero):
            # Without mantissa bits, the code's parity depends on the exponent too.
            odd = steps + (exponent - lowest << fraction_bits) & 1
            if rounding == "to_odd":  # a format without zero numbers its codes from step 1
                steps = steps + as_type((rest != 0) & (odd != int(layout.zero)))
            else:
                steps = steps + as_type(rest + odd > unit >> 1)
        elif rounding in ("nearest_even", "nearest_away"):
            steps = steps + as_type(rest >= unit >> 1)
        elif rounding in ("toward_positive", "toward_negative"):
            outward = x.negative if rounding == "toward_negative" else ~x.negative
            steps = steps + as_type(outward & (rest != 0))
        elif rounding != "toward_zero":
            assert_never(rounding)
    if not layout.subnormals:
        steps = steps << gap
    code = steps + (exponent - lowest << fraction_bits)
    if not layout.zero:
        code = select(code > 0, code - 1, 0)
    code = select(x.exponent > exponent, layout.max_code + 1, code)
    return select(x.significand == 0, 0, code)


def pack(
    x: Number, layout: Layout, clamp: bool = False, rounding: Rounding = "nearest_even"
) -> Array:
    """The bits of the number in a float type. With `clamp`, overflow gives the max, not Inf."""
    infinity = layout.max_code + 1
    magnitude = clip(round_magnitude(x, layout, rounding), 0, infinity - clamp)
    magnitude = select(x.infinite, infinity, magnitude)
    magnitude = select(x.nan, infinity | 1 << layout.mantissa_bits - 1, magnitude)
    return select(x.negative, magnitude | -1 << layout.bits - 1, magnitude)


def pack_float64(x: Number) -> Array:
    """The float64 bits of a number, which float32 must hold."""
    exponent, significand = as_type(x.exponent, "int64"), as_type(x.significand, "int64")
    magnitude = select(significand == 0, 0, (exponent + 1022 << 52) + (significand << 52 - TOP))
    magnitude = select(x.nan, 0xFFF << 51, select(x.infinite, 0x7FF << 52, magnitude))
    return select(x.negative, magnitude | -1 << 63, magnitude)


def to_float32(x: Number) -> Number:
    """The nearest float32. Overflow gives the max, not Inf."""
    return unpack(pack(x, FLOAT32, clamp=True), FLOAT32)


def _normalised(x: Number) -> Number:
    """Move the significand's leading bit up to `TOP`, if it is one place too low."""
    low = as_type(x.significand >> TOP == 0)
    return x._replace(exponent=x.exponent - low, significand=x.significand << low)


def divide(x: Number, divisor: Number) -> Number:
    """A float32 value over a positive, finite one."""
    a, b = x.significand >> TOP - 23, divisor.significand >> TOP - 23
    b = b | 1 << 23
    # Floats give two estimates of a * 2^25 / b, and may be ten ulps out. The remainders are small,
    # so they are exact although the terms wrap.
    inverse = 1 / as_type(b, "float32")
    quotient = as_type(as_type(a, "float32") * inverse * 2.0**25)
    rest = (a << 25) - quotient * b
    more = as_type(as_type(rest, "float32") * inverse + 256.5) - 256
    rest = rest - more * b
    significand = quotient + more - as_type(rest < 0) << TOP - 25 | as_type(rest != 0)
    return _normalised(x._replace(exponent=x.exponent - divisor.exponent, significand=significand))


def multiply(element: Number, scale: Number) -> Number:
    """A format's value times a float32 one. Every NaN is positive."""
    a, b = element.significand >> TOP - 7, scale.significand >> TOP - 23
    low = a * (b & 3)
    significand = a * (b >> 2) + (low >> 2) | as_type(low & 3 != 0)
    infinite = element.infinite | scale.infinite
    nan = element.nan | scale.nan | infinite & (element.is_zero | scale.is_zero)
    negative = (element.negative ^ scale.negative) & ~nan
    exponent = element.exponent + scale.exponent + 1
    return _normalised(Number(negative, exponent, significand, infinite & ~nan, nan))
