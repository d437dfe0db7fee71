"""A cast as the constants that generated code is specialised for."""

import functools
import math
from dataclasses import dataclass

from fp8kit._spec import reference
from fp8kit._spec.cast import Cast


@dataclass(frozen=True)
class Encoding:
    """The codes are those of positive input, unless they are named otherwise."""

    rounding: str
    bits: int
    mantissa_bits: int
    min_exponent: int
    zero: bool
    subnormals: bool
    sign_code: int
    signs_zero: bool
    max_code: int
    overflow_code: int
    negative_overflow_code: int  # without its sign
    infinity_code: int
    nan_code: int
    nan_sign: int
    below_code: int  # in an unsigned format, of a negative value that does not round to zero
    minus_infinity_code: int


@functools.lru_cache(maxsize=1024)
def encoding(cast: Cast) -> Encoding:
    """The constants of a cast."""
    format = cast.format

    def code(value: float) -> int:
        return reference.encode(value, format, cast.rounding, cast.overflow, 0, cast.max_code)

    def unsigned(code: int) -> int:
        return code if code == format._nan_code else code & ~format._sign_code

    return Encoding(
        rounding=cast.rounding,
        bits=format.bits,
        mantissa_bits=format.mantissa_bits,
        min_exponent=format._min_exponent,
        zero=format.zero,
        subnormals=format.subnormals,
        sign_code=format._sign_code,
        signs_zero=format.nan != "negative_zero",
        max_code=cast.max_code,
        overflow_code=code(1e300),
        negative_overflow_code=unsigned(code(-1e300)),
        infinity_code=code(math.inf),
        nan_code=format._nan_code,
        nan_sign=format._sign_code if format.nan else 0,
        below_code=code(-1e300),
        minus_infinity_code=code(-math.inf),
    )
