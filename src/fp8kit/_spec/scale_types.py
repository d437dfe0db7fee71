"""The types in which scales are stored. A type is one record of `SCALE_TYPES`."""

from typing import Literal, NamedTuple

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format

ScaleFormat = Literal["float32", "bfloat16", "float16", "e8m0fnu", "e4m3fn"]
ScaleRule = Literal["ceil", "floor", "nearest", "search"]


class ScaleType(NamedTuple):
    """How a scale is stored and chosen.

    Attributes:
        name: What `Scheme.scale_format` calls it.
        element: What an array of such scales holds.
        powers_of_two: Whether a scale is only float32's exponent field, so that dividing is exact.
        rules: The values of `Scheme.scale_rule` that it takes.
    """

    name: ScaleFormat
    element: Element
    powers_of_two: bool = False
    rules: tuple[ScaleRule, ...] = ("ceil", "search")

    @property
    def is_narrow(self) -> bool:
        """Whether it is a small float, whose short range a tensor scale can shift."""
        return isinstance(self.element, Format) and not self.powers_of_two


SCALE_TYPES = {
    kind.name: kind
    for kind in (
        ScaleType("float32", "float32"),
        ScaleType("bfloat16", "bfloat16"),
        ScaleType("float16", "float16"),
        ScaleType(
            "e8m0fnu", Format.of("e8m0fnu"), powers_of_two=True, rules=("ceil", "floor", "search")
        ),
        ScaleType("e4m3fn", Format.of("e4m3fn"), rules=("ceil", "nearest", "search")),
    )
}

# By the name of the dtype that holds them.
STORED_AS = {str(kind.element): kind for kind in SCALE_TYPES.values()}
