"""The text that MLIR's printer gives a float."""

import functools
import math

from fp8kit._spec import reference
from fp8kit._spec.format import Format


@functools.lru_cache(maxsize=4096)
def literal(code: int, format: Format) -> str:
    """Six digits if they read back, as they do up to 16 bits. Then more, and at last the code."""
    if math.isfinite(value := format._value(code)):
        digits, exponent = _digits(value, 6)
        short = math.copysign(float(f"{digits}e{exponent}"), value)
        if reference.encode(short, format) == code:
            return f"{short:.6e}"
        text = _in_full(
            *_digits(value, precision := 2 + (format.mantissa_bits + 1) * 59 // 196), precision
        )
        if "." in text:
            return "-" * (value < 0) + text
    return f"0x{code:0{format.bits // 4 if format.bits > 8 else 1}X}"


def _digits(value: float, precision: int) -> tuple[str, int]:
    """At most so many digits of a magnitude, with no zero at their end, and the last one's power.

    LLVM first cuts the exact digits to about as many bits as it needs, and rounds half up only what
    is left over. So 2**-10 ends in 62 and 2**-9 in 13, and doing the same keeps the texts equal.
    """
    numerator, denominator = abs(value).as_integer_ratio()
    places = denominator.bit_length() - 1
    exact = numerator * 5**places
    cut = max(exact.bit_length() - (precision * 196 + 58) // 59, 0) * 59 // 196  # about log10(2)
    kept = exact // 10**cut
    surplus = max(len(str(kept)) - precision, 0)
    text = str((kept + 10**surplus // 2) // 10**surplus)
    digits = text.rstrip("0") or "0"
    return digits, cut + surplus - places + len(text) - len(digits)


def _in_full(digits: str, exponent: int, precision: int) -> str:
    """With a point where at most three zeros are needed, and otherwise with an exponent."""
    leading = exponent + len(digits) - 1
    if exponent > 3 or (exponent >= 0 and leading >= precision) or leading < -3:
        return f"{digits[0]}.{digits[1:] or 0}E{leading:+d}"
    if exponent >= 0:
        return digits + "0" * exponent
    padded = digits.rjust(1 - exponent, "0")
    return f"{padded[:exponent]}.{padded[exponent:]}"
