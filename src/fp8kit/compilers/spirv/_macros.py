"""A conversion as the macros that `convert.comp` is specialised by."""

from fp8kit._spec.cast import ROUNDINGS, Cast
from fp8kit._spec.elements import FLOATS, Element, size_of
from fp8kit._spec.encoding import Encoding, encoding
from fp8kit._spec.format import Format

# The wide floats that fit a shader's 32-bit words.
SHADER_FLOATS = tuple(name for name, kind in FLOATS.items() if kind.bits <= 32)

NATIVE_FORMATS = ("float8_e4m3fn", "float8_e5m2")

# GLSL's vector of four, the vector that holds its bits, and the bit casts to and from that.
_VECTORS = {
    "float8_e4m3fn": ("fe4m3vec4", "u8vec4", "floate4m3BitsToUintEXT", "uintBitsToFloate4m3EXT"),
    "float8_e5m2": ("fe5m2vec4", "u8vec4", "floate5m2BitsToUintEXT", "uintBitsToFloate5m2EXT"),
    "float16": ("f16vec4", "u16vec4", "float16BitsToUint16", "uint16BitsToFloat16"),
    "bfloat16": ("bf16vec4", "u16vec4", "bfloat16BitsToUintEXT", "uintBitsToBFloat16EXT"),
    "float32": ("vec4", "uvec4", "floatBitsToUint", "uintBitsToFloat"),
}


def macros(source: Element, target: Element, cast: Cast, *, native: bool) -> dict[str, str]:
    """Each macro's definition. `cast` describes whichever of the two types is a format."""
    read, written = (
        encoding(cast) if isinstance(element, Format) else _float_encoding(element)
        for element in (source, target)
    )
    numbers: dict[str, int] = {
        "native": native,
        **{rounding: number for number, rounding in enumerate(ROUNDINGS)},
        "source_width": 8 * size_of(source),
        "source_mantissa_bits": read.mantissa_bits,
        "source_min_exponent": read.min_exponent,
        "source_zero": read.zero,
        "source_subnormals": read.subnormals,
        "source_infinity": isinstance(source, str) or source.infinity,
        "source_lone_nan": not read.signs_zero,
        "target_width": 8 * size_of(target),
        "target_mantissa_bits": written.mantissa_bits,
        "target_min_exponent": written.min_exponent,
        "target_zero": written.zero,
        "target_subnormals": written.subnormals,
        "target_signs_zero": written.signs_zero,
    }
    codes = {
        "source_magnitude_mask": (read.sign_code or 1 << read.bits) - 1,
        "source_sign_code": read.sign_code,
        "source_max_code": read.max_code,
        **{f"target_{k}": v for k, v in vars(written).items() if k.endswith(("_code", "_sign"))},
    }
    return {
        **{name.upper(): f"({n})" if n < 0 else f"{n:d}" for name, n in numbers.items()},
        **{name.upper(): f"0x{code:X}u" for name, code in codes.items()},
        "TARGET_ROUNDING": written.rounding.upper(),
        **(_native_macros(source, target, cast) if native else {}),
    }


def _float_encoding(name: str) -> Encoding:
    """IEEE 754's default conversion to a wide type."""
    wide = FLOATS[name]
    sign, infinity = 1 << wide.bits - 1, wide.max_code + 1
    return Encoding(
        rounding="nearest_even",
        bits=wide.bits,
        mantissa_bits=wide.mantissa_bits,
        min_exponent=1 - wide.bias,
        zero=True,
        subnormals=True,
        sign_code=sign,
        signs_zero=True,
        max_code=wide.max_code,
        overflow_code=infinity,
        negative_overflow_code=infinity,
        infinity_code=infinity,
        nan_code=infinity | 1 << wide.mantissa_bits - 1,
        nan_sign=sign,
        below_code=sign | wide.bias << wide.mantissa_bits,
        minus_infinity_code=sign | infinity,
    )


def _native_macros(source: Element, target: Element, cast: Cast) -> dict[str, str]:
    (_, bits, _, from_bits), (vector, _, to_bits, _) = (
        _VECTORS[element if isinstance(element, str) else element._canonical_name]
        for element in (source, target)
    )
    return {
        "SATURATE": f"{cast.overflow == 'saturate':d}",
        "FLOAT_WIDTH": f"{8 * max(size_of(source), size_of(target))}",
        "FLOAT16": f"{'float16' in (source, target):d}",
        "SOURCE_FROM_BITS(bits)": f"{from_bits}({bits}(bits))",
        "TARGET_VECTOR": vector,
        "TARGET_TO_BITS": to_bits,
    }
