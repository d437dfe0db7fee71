"""A number's code under a cast."""

from fp8kit._backends.portable.numbers import Layout, Number, round_magnitude, select
from fp8kit._backends.portable.philox import signed
from fp8kit._backends.protocol import Array
from fp8kit._spec.cast import Cast
from fp8kit._spec.encoding import encoding


def encode(x: Number, cast: Cast, random: Array | None) -> Array:
    """The codes, as int32. NaN gives 0 in a format that has none."""
    rule = encoding(cast)
    code = round_magnitude(x, Layout.of(cast.format), cast.rounding, random)
    over = code > rule.max_code
    code = select(over, rule.overflow_code, code)
    if rule.negative_overflow_code != rule.overflow_code:
        code = select(over & x.negative, rule.negative_overflow_code, code)
    code = select(x.infinite, rule.infinity_code, code)
    if rule.sign_code:
        has_sign = x.negative if rule.signs_zero else x.negative & (code != 0)
        code = select(has_sign, code | signed(rule.sign_code), code)
    else:
        below = x.negative & (code != 0) if rule.zero else x.negative | x.is_zero
        code = select(below, rule.below_code, code)
        code = select(x.negative & x.infinite, rule.minus_infinity_code, code)
    code = select(x.nan, rule.nan_code, code)
    return select(x.nan & x.negative, signed(rule.nan_code | rule.nan_sign), code)
