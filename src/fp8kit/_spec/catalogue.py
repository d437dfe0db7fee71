"""The built-in formats. Each is one line of data."""

from typing import Literal, NamedTuple

Nan = Literal["ieee", "all_ones", "negative_zero"]


class Fields(NamedTuple):
    """All that tells one format from another."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    nan: Nan | None
    infinity: bool = False
    signed: bool = True
    zero: bool = True
    subnormals: bool = True


ML_DTYPES = {
    "float8_e4m3fn": Fields(4, 3, 7, "all_ones"),
    "float8_e5m2": Fields(5, 2, 15, "ieee", infinity=True),
    "float8_e4m3": Fields(4, 3, 7, "ieee", infinity=True),
    "float8_e3m4": Fields(3, 4, 3, "ieee", infinity=True),
    "float8_e4m3fnuz": Fields(4, 3, 8, "negative_zero"),
    "float8_e5m2fnuz": Fields(5, 2, 16, "negative_zero"),
    "float8_e4m3b11fnuz": Fields(4, 3, 11, "negative_zero"),
    "float8_e5m3fnu": Fields(5, 3, 15, "all_ones", signed=False),
    "float8_e8m0fnu": Fields(8, 0, 127, "all_ones", signed=False, zero=False),
    "float6_e2m3fn": Fields(2, 3, 1, None),
    "float6_e3m2fn": Fields(3, 2, 3, None),
    "float4_e2m1fn": Fields(2, 1, 1, None),
}


def p3109(bits: int, precision: int, signed: bool, infinity: bool) -> Fields:
    """A format of the IEEE P3109 draft. Its precision counts the implicit bit."""
    exponent_bits = bits - precision + (not signed)
    nan: Nan = "negative_zero" if signed else "all_ones"
    return Fields(exponent_bits, precision - 1, 2 ** (exponent_bits - 1), nan, infinity, signed)


# Signed or unsigned, and extended (with Inf) or finite. `naming.py` knows the other widths.
P3109 = {
    f"binary8p{precision}{sign}{domain}": p3109(8, precision, sign == "s", domain == "e")
    for sign in "su"
    for precision in range(1, 8 + (sign == "u"))
    for domain in "ef"
}

WIDE_FORMATS = {
    "float16": Fields(5, 10, 15, "ieee", infinity=True),
    "bfloat16": Fields(8, 7, 127, "ieee", infinity=True),
    "tf32": Fields(8, 10, 127, "ieee", infinity=True),
    "float32": Fields(8, 23, 127, "ieee", infinity=True),
}

BUILT_IN = ML_DTYPES | P3109 | WIDE_FORMATS

# Two P3109 formats are in ml_dtypes too, and keep its names.
CANONICAL_NAMES = {fields: name for name, fields in reversed(BUILT_IN.items())}
