"""Packs the core's `Settings` and `ProductSettings`.

The types here mirror those of `csrc/request.hpp` and `csrc/product/product.hpp`, under the same
names. `tests/core/test_settings.py` has a C++ compiler check every field and enumerator.
"""

import functools
from ctypes import Structure, c_bool, c_int32, c_int64
from typing import Any

from fp8kit._spec.accumulator import Emulation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import FLOATS, INTEGERS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import STORED_AS
from fp8kit._spec.scheme import Scheme, scale_type

FOUND_NAN, FOUND_BAD_CODE, FOUND_BAD_SCALE = 1, 2, 4  # the bits of the core's `Found`


def _enum(name: str, members: str) -> Any:
    """An `enum class`. Its `of` maps each member's name to its value."""
    return type(name, (c_int32,), {"of": {each: at for at, each in enumerate(members.split())}})


def _struct(name: str, **fields: Any) -> Any:
    """A struct. Having no `__dict__`, it refuses a keyword that is none of its fields."""
    return type(name, (Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


_Verb = _enum("Verb", "encode round decode quantize quantize_scaled dequantize round_scales")
_Type = _enum("Type", " ".join(["code", *FLOATS, "boolean", *INTEGERS]))
_Nan = _enum("Nan", "none ieee all_ones negative_zero")
_Rounding = _enum(
    "Rounding", "nearest_even nearest_away toward_zero toward_positive toward_negative stochastic"
)
_Overflow = _enum("Overflow", "nonfinite saturate propagate")
_ScaleRule = _enum("ScaleRule", "ceil floor")

_Format = _struct(
    "Format",
    **dict.fromkeys(["exponent_bits", "mantissa_bits", "bias"], c_int32),
    nan=_Nan,
    **dict.fromkeys(["is_signed", "infinity", "zero"], c_bool),
)
_Cast = _struct("Cast", format=_Format, rounding=_Rounding, overflow=_Overflow, max_code=c_int32)
_ScaleType = _struct("ScaleType", element=_Type, powers_of_two=c_bool)
Settings = _struct(
    "Settings",
    verb=_Verb,
    cast=_Cast,
    source=_Type,
    source_format=_Format,
    source_is_swapped=c_bool,
    target=_Type,
    scale=_ScaleType,
    scale_rule=_ScaleRule,
    streamed=c_bool,
)
ProductSettings = _struct(
    "ProductSettings",
    formats=_Format * 2,
    scale_types=_ScaleType * 2,
    core=_struct("TensorCore", group=c_int32, kept_bits=c_int32),
    period=c_int64,
    along_k=c_bool,
)


@functools.lru_cache(maxsize=1024)
def pack(
    verb: str,
    cast: Cast,
    source: Element,
    native: bool,
    target: Element,
    scheme: Scheme | None,
    streamed: bool = False,
) -> bytes:
    """The settings of one kind of call. `native` says that the source has this CPU's byte order."""
    modes = _Rounding.of[cast.rounding], _Overflow.of[cast.overflow]
    settings = Settings(
        verb=_Verb.of[verb],
        cast=_Cast(_format(cast.format), *modes, cast.max_code),
        source=_type(source),
        source_format=_format(source),
        source_is_swapped=not native,
        target=_type(target),
        scale=_scale_type(scheme, target if verb == "round_scales" else "float32"),
        scale_rule=_ScaleRule.of[scheme.scale_rule if scheme else "ceil"],
        streamed=streamed,
    )
    return bytes(settings)


@functools.lru_cache(maxsize=256)
def pack_product(
    elements: tuple[Element, Element],
    schemes: tuple[Scheme | None, Scheme | None],
    emulation: Emulation | None,
    along_k: bool,
) -> bytes:
    """The settings of one kind of product."""
    formats, scale_types = tuple(map(_format, elements)), tuple(map(_scale_type, schemes))
    settings = ProductSettings(formats=formats, scale_types=scale_types, along_k=along_k)
    if emulation:
        settings.core = emulation.core.group, emulation.core.kept_bits
        settings.period = emulation.period
    return bytes(settings)


def _type(element: Element) -> Any:
    name = "code" if isinstance(element, Format) else "boolean" if element == "bool" else element
    return _Type.of[name]


def _format(element: Element) -> Any:
    """All zero for a wide type."""
    if not isinstance(element, Format):
        return _Format()
    layout = element.exponent_bits, element.mantissa_bits, element.bias
    facts = _Nan.of[element.nan or "none"], element.signed, element.infinity, element.zero
    return _Format(*layout, *facts)


def _scale_type(scheme: Scheme | None, default: Element = "float32") -> Any:
    kind = scale_type(scheme) if scheme else STORED_AS[str(default)]
    assert kind.powers_of_two or kind.element in FLOATS, f"no kernel takes {kind.name} scales"
    return _ScaleType(_type(kind.element), kind.powers_of_two)
