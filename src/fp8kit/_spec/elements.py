"""The types that arrays hold: a `Format` of at most 8 bits, or the name of a wider type."""

from typing import Any, TypeAlias

from fp8kit._spec.cache import cached
from fp8kit._spec.format import Format, TypeLike
from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name

Element: TypeAlias = Format | str

# One of `FLOATS`, by its name or as a NumPy, torch or JAX dtype.
FloatLike: TypeAlias = TypeLike


class WideFloat:
    """An IEEE binary type. Its attributes mean what those of `Format` do."""

    def __init__(self, exponent_bits: int, mantissa_bits: int) -> None:
        self.bits, self.mantissa_bits = 1 + exponent_bits + mantissa_bits, mantissa_bits
        self.bias = (1 << exponent_bits - 1) - 1
        self.max_code = (2 * self.bias + 1 << mantissa_bits) - 1  # the bits of `max`
        self.max = (2 - 2.0**-mantissa_bits) * 2.0**self.bias
        self.smallest_subnormal = 2.0 ** (1 - self.bias - mantissa_bits)


FLOATS = {
    "float16": WideFloat(5, 10),
    "bfloat16": WideFloat(8, 7),
    "float32": WideFloat(8, 23),
    "float64": WideFloat(11, 52),
}

# The size of one element, in bytes.
INTEGERS = {f"{sign}int{8 * size}": size for size in (1, 2, 4, 8) for sign in ("", "u")}
WIDE = {name: kind.bits // 8 for name, kind in FLOATS.items()} | {"bool": 1} | INTEGERS


def size_of(element: Element) -> int:
    """The size of one element, in bytes."""
    return 1 if isinstance(element, Format) else WIDE[element]


def element_of(name_or_dtype: Any) -> Element:
    """The wide type or the format that a name or dtype stands for."""
    if isinstance(name_or_dtype, Format) or type(name_or_dtype).__hash__ is None:
        return _held_as(Format.of(name_or_dtype))
    return _element_named(name_or_dtype)


@cached
def _element_named(name_or_dtype: Any) -> Element:
    name = type_name(name_or_dtype)
    return name if name is not None and name in WIDE else _held_as(Format.of(name_or_dtype))


def _held_as(format: Format) -> Element:
    return format if format.bits <= 8 else format._array_type


def float_of(option: str, name_or_dtype: FloatLike | Format) -> str:
    """The name of a wide float type. Anything else raises `ValueError`."""
    name = name_or_dtype._key if isinstance(name_or_dtype, Format) else type_name(name_or_dtype)
    name = name or repr(name_or_dtype)
    require_choice(option, name, FLOATS)
    return name
