"""Packs the core's `Settings` and `ProductSettings`.

Structs and enums have the names and the order that `csrc/request.hpp` and `product.hpp` give
them. `tests/core/test_settings.py` has a C++ compiler check every field and enumerator.
"""

import functools
from ctypes import Structure, c_bool, c_float, c_int32, c_int64
from typing import Any

from fp8kit._spec.accumulator import Accumulator, Emulation, TensorCore
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import FLOATS, INTEGERS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import STORED_AS
from fp8kit._spec.scheme import Scheme, scale_type

# The bits of the core's `Found`.
FOUND_NAN, FOUND_BAD_CODE, FOUND_BAD_SCALE, FOUND_DECLINED = 1, 2, 4, 8

STRUCTS: dict[str, Any] = {}  # the ctypes type of each struct that has been packed


def _enum(name: str, members: str) -> dict[str, Any]:
    """The values of an `enum class`, by name."""
    kind = type(name, (c_int32,), {"members": members.split()})
    return {member: kind(value) for value, member in enumerate(members.split())}


def _struct(name: str, **fields: Any) -> Any:
    """A struct of these ctypes values, in this order."""
    if name not in STRUCTS:  # making a class is slow, and each new tensor scale comes here
        layout = {"_fields_": [(field, type(value)) for field, value in fields.items()]}
        STRUCTS.setdefault(name, type(name, (Structure,), layout))
    return STRUCTS[name](**fields)


_VERBS = _enum(
    "Verb", "encode round decode quantize quantize_scaled dequantize round_scales measure search"
)
_TYPES = _enum("Type", " ".join(["code", *FLOATS, "boolean", *INTEGERS]))
_NANS = _enum("Nan", "none ieee all_ones negative_zero")
_ROUNDINGS = _enum(
    "Rounding",
    "nearest_even nearest_away toward_zero toward_positive toward_negative stochastic to_odd",
)
_OVERFLOWS = _enum("Overflow", "nonfinite saturate propagate infinity")
_SCALE_RULES = _enum("ScaleRule", "ceil floor nearest")
_METHODS = _enum("Method", "tensor_core accumulator integers pairs few_rows strips")


@functools.lru_cache(maxsize=1024)
def pack(
    verb: str,
    cast: Cast,
    source: Element,
    native: bool,
    target: Element,
    scheme: Scheme | None,
    streamed: bool = False,
    factor: float = 1.0,
) -> bytes:
    """The settings of one kind of call.

    `native` says that the source has this CPU's byte order, and `factor` is the tensor scale.
    """
    rule = scheme.scale_rule if scheme else "ceil"
    if scheme and rule == "search":  # it starts from this one's scale
        rule = "nearest" if scale_type(scheme).is_narrow else "ceil"
    settings = _struct(
        "Settings",
        verb=_VERBS[verb],
        cast=_cast(cast),
        source=_type(source),
        source_format=_format(source),
        source_is_swapped=c_bool(not native),
        target=_type(target),
        scale=_scale_type(scheme, target if verb == "round_scales" else "float32", factor),
        scale_rule=_SCALE_RULES[rule],
        streamed=c_bool(streamed),
        packed=c_bool(bool(scheme and scheme.packed and verb != "search")),
    )
    return bytes(settings)


@functools.lru_cache(maxsize=256)
def pack_product(
    method: str,
    elements: tuple[Element, Element],
    schemes: tuple[Scheme | None, Scheme | None],
    emulation: Emulation | None = None,
) -> bytes:
    """The settings of one kind of product. Tensor scales come with each call."""
    adder, period = emulation or (None, 0)
    sums = (
        adder if isinstance(adder, Accumulator) else Accumulator("float32")
    )  # else it is not read
    settings = _struct(
        "ProductSettings",
        method=_METHODS[method],
        types=_array(*map(_type, elements)),
        formats=_array(*map(_format, elements)),
        scale_types=_array(*map(_scale_type, schemes)),
        packed=_array(*(c_bool(bool(scheme and scheme.packed)) for scheme in schemes)),
        kept_bits=c_int32(adder.kept_bits if isinstance(adder, TensorCore) else 0),
        sum=_cast(make_cast(sums.format, sums.rounding, "nonfinite")),
        group=c_int64(min(adder.group, period) if adder else 0),
        period=c_int64(period),
    )
    return bytes(settings)


@functools.lru_cache(maxsize=16)
def pack_format(format: Format) -> bytes:
    """The core's `Format`."""
    return bytes(_format(format))


def _array(*items: Any) -> Any:
    return (type(items[0]) * len(items))(*items)


def _type(element: Element) -> Any:
    name = "code" if isinstance(element, Format) else "boolean" if element == "bool" else element
    return _TYPES[name]


def _cast(cast: Cast) -> Any:
    modes = {"rounding": _ROUNDINGS[cast.rounding], "overflow": _OVERFLOWS[cast.overflow]}
    return _struct("Cast", format=_format(cast.format), **modes, max_code=c_int32(cast.max_code))


def _format(element: Element) -> Any:
    """The core does not read this field for a wide type, so any format can stand in."""
    format = element if isinstance(element, Format) else Format.of("e5m2")
    layout = {f: c_int32(getattr(format, f)) for f in ("exponent_bits", "mantissa_bits", "bias")}
    facts = {"is_signed": format.signed, "infinity": format.infinity, "zero": format.zero}
    facts["subnormals"] = format.subnormals
    flags = {field: c_bool(fact) for field, fact in facts.items()}
    return _struct("Format", **layout, nan=_NANS[format.nan or "none"], **flags)


def _scale_type(scheme: Scheme | None, default: Element = "float32", factor: float = 1.0) -> Any:
    """The type of the scheme's scales or, without a scheme, of scales held in `default`."""
    kind = scale_type(scheme) if scheme else STORED_AS[str(default)]
    assert kind.element in FLOATS or kind.powers_of_two or _has_normal_one(kind.element), (
        f"no kernel takes {kind.name} scales"
    )
    element, powers_of_two = _type(kind.element), c_bool(kind.powers_of_two)
    return _struct(
        "ScaleType",
        element=element,
        powers_of_two=powers_of_two,
        format=_format(kind.element),
        factor=c_float(factor),
    )


def _has_normal_one(element: Element) -> bool:
    """Narrow scales need a NaN, and normal values that lie around 1."""
    is_float = isinstance(element, Format) and element.nan == "all_ones" and element.mantissa_bits
    return bool(is_float and isinstance(element, Format) and 0 < element.bias < 64)
