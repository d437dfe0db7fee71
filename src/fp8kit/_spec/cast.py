"""`Cast`: a format, with how values are brought into it."""

import functools
from dataclasses import dataclass
from typing import Literal, get_args

from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice

Rounding = Literal[
    "nearest_even",
    "nearest_away",
    "toward_zero",
    "toward_positive",
    "toward_negative",
    "stochastic",
]
Overflow = Literal["nonfinite", "saturate", "propagate"]

ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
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


@functools.lru_cache(maxsize=1024)
def _cast(format: Format, rounding: Rounding, overflow: Overflow, result: Element) -> Cast:
    codes = range(format._max_code, -1, -1)
    shared = next((code for code in codes if _holds(result, format._magnitude(code))), 0)
    return Cast(format, rounding, overflow, shared)


def _holds(element: Element, value: float) -> bool:
    if isinstance(element, Format):
        return value in element.values
    # A format's values have at most 8 significant bits, so only the range can be too small.
    return value <= FLOATS[element].max and value % FLOATS[element].smallest_subnormal == 0
