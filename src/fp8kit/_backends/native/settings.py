"""Packs the core's `Settings` and `ProductSettings`. The tuples follow the order of its enums."""

import functools
import struct

from fp8kit._spec.accumulator import Emulation
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS, Cast
from fp8kit._spec.elements import WIDE, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type

FOUND_NAN, FOUND_BAD_CODE, FOUND_BAD_SCALE = 1, 2, 4

_VERBS = ("encode", "round", "decode", "quantize", "quantize_scaled", "dequantize", "round_scales")
_TYPES = ("code", *WIDE)
_NANS = (None, "ieee", "all_ones", "negative_zero")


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
    return struct.pack(
        "i20s3ii20si4i",
        _VERBS.index(verb),
        _pack_format(cast.format),
        ROUNDINGS.index(cast.rounding),
        OVERFLOWS.index(cast.overflow),
        cast.max_code,
        _type(source),
        _pack_format(source) if isinstance(source, Format) else b"",
        not native,
        _type(target),
        _type(scale_type(scheme).element) if scheme else 0,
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
        "20s20s2i2i2q",
        *(_pack_format(each) if isinstance(each, Format) else b"" for each in elements),
        *(_type(scale_type(scheme).element if scheme else "float32") for scheme in schemes),
        *((emulation.core.group, emulation.core.kept_bits) if emulation else (0, 0)),
        emulation.period if emulation else 0,
        along_k,
    )


def _type(element: Element) -> int:
    return _TYPES.index("code" if isinstance(element, Format) else element)


def _pack_format(format: Format) -> bytes:
    layout = format.exponent_bits, format.mantissa_bits, format.bias, _NANS.index(format.nan)
    return struct.pack("4i3?", *layout, format.signed, format.infinity, format.zero)
