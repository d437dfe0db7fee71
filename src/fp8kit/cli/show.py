"""`fp8kit show`."""

import bisect
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

import typer

from fp8kit._spec import reference
from fp8kit._spec.cast import DETERMINISTIC, OVERFLOWS
from fp8kit._spec.format import Format
from fp8kit._spec.spellings import SPELLINGS
from fp8kit.cli.formats import HEADINGS, describe
from fp8kit.cli.table import print_table


def show(
    format: Annotated[
        str, typer.Argument(help="A name that `fp8kit formats` gives, or a spelling.")
    ],
    values: Annotated[
        list[str] | None,
        typer.Argument(
            help="Such as 0.3, -1e-3, 1/3, 0x1.8p3, inf or nan; or a code: 0x7e, 0b101."
        ),
    ] = None,
) -> None:
    """Show a format's bit fields and limits, or how values round to it."""
    known = Format.of(format)
    numbers = [_parse(text, known) for text in values or ()]
    print_table([HEADINGS, describe(known)])
    if not values:
        _show_format(known)
    for text, number in zip(values or (), numbers, strict=True):
        print(f"\n{text}")
        _show_value(number, known)


def _parse(text: str, format: Format) -> reference.Number:
    """Numbers are taken exactly, not through a float, so that they round once."""
    try:
        if re.fullmatch(r"0x[\da-f]+|0b[01]+", text.lower()):
            if (code := int(text, 0)) >> format.bits:
                raise ValueError
            return format._value(code)
        if found := re.fullmatch(
            r"([+-]?)0x([\da-f]*)\.?([\da-f]*)(?:p([+-]?\d{1,4}))?", text.lower()
        ):
            sign, whole, fraction, exponent = found.groups("0")
            power = int(exponent) - 4 * len(fraction)
            number = int(sign + whole + fraction, 16) * Fraction(2) ** power
        elif "/" in text:
            number = Fraction(text)
        elif not math.isfinite(rough := float(text)) and text[-1].isalpha():
            return rough
        elif abs(Decimal(text).adjusted()) < 1000:
            number = Fraction(text)
        else:
            raise OverflowError
        if number == 0:
            return -0.0 if text.startswith("-") else 0.0
        if float(number):
            return number
    except (ArithmeticError, ValueError):
        pass
    raise ValueError(f"{text!r} is neither a number in float64's range nor a code of {format.name}")


def _show_format(format: Format) -> None:
    landmarks = {"smallest": format._least_code}
    if format.smallest_subnormal < format.smallest_normal <= format.max:
        landmarks["smallest normal"] = 1 << format.mantissa_bits
    landmarks["max"] = format._max_code
    if format.infinity:
        landmarks["Inf"] = format._max_code + 1
    if format.nan:
        landmarks["NaN"] = format._nan_code
    rows = [(name, *_cells(code, format)) for name, code in landmarks.items()]
    print()
    print_table([("", "code", "fields", "value"), *rows])
    name = format._canonical_name
    if spellings := [(system, names[name]) for system, names in SPELLINGS.items() if name in names]:
        print()
        print_table(spellings)


def _show_value(number: reference.Number, format: Format) -> None:
    codes = list(_neighbours(number, format))
    codes += [(mode, reference.encode(number, format, mode)) for mode in DETERMINISTIC]
    codes += [(f"stochastic, {p:.3%}", code) for code, p in _chances(number, format).items()]
    if not -format.max <= number <= format.max:
        codes += [
            (f"overflow={mode}", reference.encode(number, format, overflow=mode))
            for mode in OVERFLOWS
        ]
    rows = [(name, *_cells(code, format), *_errors(code, number, format)) for name, code in codes]
    print_table([("", "code", "fields", "value", "error", "relative"), *rows])


def _neighbours(number: reference.Number, format: Format) -> Iterator[tuple[str, int]]:
    """The codes of the nearest finite values below and above a number, where there are any."""
    if number != number:
        return
    # The finite values in rising order have the places from `-negatives` to the max's code.
    negatives = format._max_code * format.signed

    def code(place: int) -> int:
        if abs(place) < format._least_code:
            return 0
        return place if place >= 0 else format._sign_code - place

    places = range(-negatives, format._max_code + 1)
    below = bisect.bisect_left(places, number, key=lambda place: format._value(code(place))) - 1
    above = bisect.bisect_right(places, number, key=lambda place: format._value(code(place)))
    for name, index in ("below", below), ("above", above):
        if 0 <= index < len(places):
            yield name, code(places[index])


def _chances(number: reference.Number, format: Format) -> dict[int, float]:
    """How likely stochastic rounding is to give each code."""

    def code(random: int) -> int:
        return reference.encode(number, format, "stochastic", random=random)

    inner = bisect.bisect(range(65536), False, key=lambda random: code(random) != code(0)) / 65536
    return {code(65535): 1 - inner, code(0): inner}


def _cells(code: int, format: Format) -> tuple[str, str, str]:
    bits = f"{code:0{format.bits}b}"
    mantissa = format.bits - format.mantissa_bits
    fields = bits[: format.signed], bits[format.signed : mantissa], bits[mantissa:]
    digits = max(2, -(-format.bits // 4))
    return f"0x{code:0{digits}x}", " ".join(filter(None, fields)), repr(format._value(code))


def _errors(code: int, number: reference.Number, format: Format) -> tuple[str, str]:
    if not (math.isfinite(format._value(code)) and math.isfinite(number)):
        return "", ""
    error = Fraction(format._value(code)) - Fraction(number)
    return f"{float(error):+.4g}", f"{float(error) / abs(float(number)):+.3g}" if number else ""
