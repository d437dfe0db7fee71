"""`Cast`: a format, with how values are brought into it."""

import bisect
import functools
from dataclasses import dataclass
from typing import Literal, get_args

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice

Rounding = Literal[
    "nearest_even",
    "nearest_away",
    "toward_zero",
    "toward_positive",
    "toward_negative",
    "stochastic",
    "to_odd",
]
Overflow = Literal["nonfinite", "saturate", "propagate", "infinity"]

ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
DETERMINISTIC = tuple(rounding for rounding in ROUNDINGS if rounding != "stochastic")
OVERFLOWS: tuple[Overflow, ...] = get_args(Overflow)


@dataclass(frozen=True, eq=False)
class Cast:
    """A target format with its rounding and overflow modes. Codes above `max_code` overflow.

    `make_cast` shares instances, so they hash by identity.
    """

    format: Format
    rounding: Rounding
    overflow: Overflow
    max_code: int


def make_cast(
    format: Format, rounding: Rounding, overflow: Overflow, result: Element = "float32"
) -> Cast:
    """Check the options of a cast whose values have to fit the type `result` as well."""
    if rounding not in ROUNDINGS or overflow not in OVERFLOWS:
        require_choice("rounding", rounding, ROUNDINGS)
        require_choice("overflow", overflow, OVERFLOWS)
    return _cast(format, rounding, overflow, result)


def is_widening(source: Element, target: Element, rounding: Rounding, overflow: Overflow) -> bool:
    """Whether `cast` only has to decode a format into a float type."""
    is_usual = (rounding, overflow) == ("nearest_even", "nonfinite")
    return target == "float64" or (
        isinstance(source, Format) and isinstance(target, str) and is_usual
    )


@functools.lru_cache(maxsize=1024)
def _cast(format: Format, rounding: Rounding, overflow: Overflow, result: Element) -> Cast:
    # Back ends see "infinity" only where it differs from the other modes.
    if overflow == "infinity" and (format.infinity or format.signed):
        overflow = "nonfinite" if format.infinity else "saturate"
    holder = Format.of("float32" if result == "float64" else result)
    return Cast(format, rounding, overflow, _highest_shared_code(format, holder))


def _highest_shared_code(format: Format, other: Format) -> int:
    """The code of the largest value that both formats hold, or 0 if there is none."""
    code = format._max_code
    while code:
        value = format._magnitude(code)
        if (held := other._magnitude(_code_below(other, value))) == value:
            break
        code = min(_code_below(format, held), code - 1)
    return code if code >= format._least_code else 0


def _code_below(format: Format, value: float) -> int:
    """The highest code whose value is at most this one, or else 0."""
    return max(bisect.bisect(range(format._max_code + 1), value, key=format._magnitude) - 1, 0)
