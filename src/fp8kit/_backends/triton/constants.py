"""Formats, casts and types as the constants that kernels are compiled for."""

import functools
import math
import struct
from dataclasses import dataclass

from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.encoding import Encoding, encoding
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import STORED_AS
from fp8kit._spec.scheme import Scheme

_HARDWARE_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def hardware_name(format: Format) -> str:
    """Triton's name for a format that NVIDIA's cards have instructions for, or else ""."""
    return format.name_in("triton") if format._canonical_name in _HARDWARE_FORMATS else ""


def _float32_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">f", value))


@dataclass(frozen=True)
class Stored:
    """An array's element type: a wide type by its name, or `"code"` with how to decode it."""

    name: str
    bits: int = 0
    fits_bfloat16: bool = False
    mantissa_bits: int = 0
    sign_code: int = 0
    max_code: int = 0
    infinity: bool = False
    lone_nan: bool = False  # the only NaN has the code of -0
    zero: bool = True
    # Two float32 factors that rebias a code whose fields were moved to float32's places.
    rebias: float = 1.0
    rebias_rest: float = 1.0
    # Of a wide float: the float32 bits of the largest finite value that both types hold.
    limit: int = 0
    powers_of_two: bool = False  # of a scale's type: see `ScaleType`
    has_nan: bool = True
    subnormals: bool = True


@functools.lru_cache(maxsize=256)
def stored(element: Element) -> Stored:
    """The constants that kernels need to read and write an element type."""
    if isinstance(element, str):
        if (wide := FLOATS.get(element)) is None:
            return Stored(element)
        limit = _float32_bits(min(wide.max, FLOATS["float32"].max))
        return Stored(element, max_code=wide.max_code, limit=limit)
    first = min(127 - element.bias, 127)
    return Stored(
        "code",
        element.bits,
        element.mantissa_bits <= 7 and element.smallest_normal * element.eps >= 2.0**-133,
        element.mantissa_bits,
        element._sign_code,
        element._max_code,
        element.infinity,
        element.nan == "negative_zero",
        element.zero,
        2.0**first,
        2.0 ** (127 - element.bias - first),
        powers_of_two=element.name in STORED_AS and STORED_AS[element.name].powers_of_two,
        has_nan=element.nan is not None,
        subnormals=element.subnormals,
    )


@dataclass(frozen=True)
class DeviceEncoding(Encoding):
    """A cast on one kind of GPU."""

    hardware: str  # Triton's name for the type, if the GPU's own conversion is used
    largest_inside: int  # the float32 bits of the largest magnitude that `encode_inside` takes
    needs_float64: bool  # as where the header's `spans` is false for float32


@functools.lru_cache(maxsize=1024)
def device_encoding(cast: Cast, has_fp8: bool) -> DeviceEncoding:
    """The constants of a cast, on a GPU with or without exact FP8 conversions."""
    format = cast.format
    ordinary = cast.rounding == "nearest_even" and cast.max_code == format._max_code
    hardware = hardware_name(format) if has_fp8 and ordinary else ""
    # The hardware always saturates.
    limited = hardware and cast.overflow == "nonfinite"
    spare_bits = 16 if cast.rounding == "stochastic" else 1
    return DeviceEncoding(
        **vars(encoding(cast)),
        needs_float64=format._min_exponent < -126 or format.mantissa_bits + spare_bits > 23,
        hardware=hardware,
        largest_inside=_float32_bits(format.max) if limited else FLOATS["float32"].max_code,
    )


@dataclass(frozen=True)
class Scaling:
    """How a block's largest magnitude becomes its scale."""

    ceil: bool
    max_exponent: int  # of the format's max, with float32's bias
    max_fraction: int
    max_bits: int
    least_bits: int


@functools.lru_cache(maxsize=256)
def scaling(scheme: Scheme) -> Scaling:
    """The constants of a scheme's scales."""
    half, exponent = math.frexp(scheme.format.max)
    exponent += 126
    significand = int(half * 2**24)
    bits = ((exponent - 1) << 23) + significand if exponent > 0 else significand >> 1 - exponent
    return Scaling(scheme.scale_rule != "floor", exponent, significand - (1 << 23), bits, 1 << 23)


# A given scale is rounded as the maximum of a block would be, in a format whose max is 1.
GIVEN_SCALES = Scaling(True, 127, 0, 127 << 23, 0)
