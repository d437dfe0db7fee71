"""Packs the core's `Settings` and `ProductSettings`. The tuples follow the order of its enums."""

import functools
import struct

from fp8kit._spec.accumulator import Emulation
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS, Cast
from fp8kit._spec.elements import WIDE, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import SCALE_TYPES, STORED_AS, ScaleType
from fp8kit._spec.scheme import Scheme, scale_type

FOUND_NAN, FOUND_BAD_CODE, FOUND_BAD_SCALE = 1, 2, 4

_VERBS = ("encode", "round", "decode", "quantize", "quantize_scaled", "dequantize", "round_scales")
_TYPES = ("code", *WIDE)
_NANS = (None, "ieee", "all_ones", "negative_zero")
_FLOAT32 = SCALE_TYPES["float32"]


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
    """The settings of one kind of call. `native` is the source's byte order."""
    # Without a scheme, the only scales are those that `round_scales` writes to its target.
    scale = scale_type(scheme) if scheme else STORED_AS.get(str(target), _FLOAT32)
    return struct.pack(
        "i20s3ii20sii8s2i",
        _VERBS.index(verb),
        _pack_format(cast.format),
        ROUNDINGS.index(cast.rounding),
        OVERFLOWS.index(cast.overflow),
        cast.max_code,
        _type(source),
        _pack_format(source) if isinstance(source, Format) else b"",
        not native,
        _type(target),
        _pack_scale_type(scale),
        bool(scheme and scheme.scale_rule == "floor"),
        streamed,
    )


@functools.lru_cache(maxsize=256)
def pack_product(
    elements: tuple[Element, Element],
    schemes: tuple[Scheme | None, Scheme | None],
    emulation: Emulation | None,
    along_k: bool,
) -> bytes:
    """The settings of one kind of product."""
    return struct.pack(
        "20s20s8s8s2i2q",
        *(_pack_format(each) if isinstance(each, Format) else b"" for each in elements),
        *(_pack_scale_type(scale_type(scheme) if scheme else _FLOAT32) for scheme in schemes),
        *((emulation.core.group, emulation.core.kept_bits) if emulation else (0, 0)),
        emulation.period if emulation else 0,
        along_k,
    )


def _type(element: Element) -> int:
    return _TYPES.index("code" if isinstance(element, Format) else element)


def _pack_scale_type(kind: ScaleType) -> bytes:
    return struct.pack("i?", _type(kind.element), kind.powers_of_two)


def _pack_format(format: Format) -> bytes:
    layout = format.exponent_bits, format.mantissa_bits, format.bias, _NANS.index(format.nan)
    return struct.pack("4i3?", *layout, format.signed, format.infinity, format.zero)
