"""The types that arrays hold: a `Format`, or the name of a wider type."""

from typing import Any, TypeAlias

from fp8kit._spec.cache import cached
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name

Element: TypeAlias = Format | str

# One of `FLOATS`, by its name or as a NumPy, torch or JAX dtype.
FloatLike: TypeAlias = Any

# Bytes an element.
FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
INTEGERS = {f"{sign}int{8 * size}": size for size in (1, 2, 4, 8) for sign in ("", "u")}
WIDE = FLOATS | {"bool": 1} | INTEGERS


def size_of(element: Element) -> int:
    """Bytes an element."""
    return 1 if isinstance(element, Format) else WIDE[element]


def element_of(name_or_dtype: object) -> Element:
    """The wide type or the format that a name or dtype stands for."""
    if isinstance(name_or_dtype, Format) or type(name_or_dtype).__hash__ is None:
        return Format.of(name_or_dtype)
    return _element_named(name_or_dtype)


@cached
def _element_named(name_or_dtype: object) -> Element:
    name = type_name(name_or_dtype)
    return name if name is not None and name in WIDE else Format.of(name_or_dtype)


def float_of(option: str, name_or_dtype: FloatLike) -> str:
    """The name of a wide float type. Anything else raises `ValueError`."""
    name = type_name(name_or_dtype) or repr(name_or_dtype)
    require_choice(option, name, FLOATS)
    return name
