"""Names that spell out a format's fields, for the formats that the catalogue does not list."""

import re
from typing import get_args

from fp8kit._spec.catalogue import BUILT_IN, CANONICAL_NAMES, WIDE_FORMATS, Fields, Nan, p3109
from fp8kit._spec.spellings import ALIASES

_LAYOUT = r"float\d\d?_e(\d)m(\d\d?)b(-?\d{1,3})"


def default_name(fields: Fields) -> str:
    """The catalogue's name for these fields, or else one such as `float8_e4m3b9_all_ones`."""
    if fields in CANONICAL_NAMES:
        return CANONICAL_NAMES[fields]
    facts = {
        "unsigned": not fields.signed,
        "no_zero": not fields.zero,
        "inf": fields.infinity and fields.nan != "ieee",
        fields.nan or "no_nan": fields.nan != "ieee",
        "no_subnormals": not fields.subnormals,
    }
    layout = f"e{fields.exponent_bits}m{fields.mantissa_bits}b{fields.bias}"
    bits = fields.signed + fields.exponent_bits + fields.mantissa_bits
    return "_".join([f"float{bits}", layout, *(fact for fact, holds in facts.items() if holds)])


def fields_named(name: str) -> Fields | None:
    """The fields that a name spells out: a `default_name`, a P3109 name, or one like `e5m6`."""
    if found := re.fullmatch(r"e([1-9])m([1-9]\d?)", name):
        exponent_bits, mantissa_bits = map(int, found.groups())
        if exponent_bits + mantissa_bits <= 8:  # the name could mean one of several byte formats
            return None
        return Fields(exponent_bits, mantissa_bits, 2 ** (exponent_bits - 1) - 1, "ieee", True)
    return _p3109_named(name) or _default_named(name)


def choose_name(fields: Fields, name: str | None) -> str:
    """The name that a format is shown by, given the one that it was asked to have."""
    if name is None:
        return default_name(fields)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string; got {name!r}")
    owner = BUILT_IN[ALIASES[name]] if name in ALIASES else fields_named(name)
    if owner != fields and name in ALIASES and name not in WIDE_FORMATS:
        raise ValueError(f"the name {name!r} belongs to another format; choose another, or None")
    if owner != fields and owner:
        return default_name(fields)  # `dataclasses.replace` passes on the old fields' name
    return default_name(fields) if re.match(_LAYOUT, name) else ALIASES.get(name, name)


def _p3109_named(name: str) -> Fields | None:
    if not (found := re.fullmatch(r"[bB]inary([1-9]\d?)p([1-9]\d?)([su])([ef])", name)):
        return None
    bits, precision, signed = int(found[1]), int(found[2]), found[3] == "s"
    if bits < 3 or precision > bits - signed:
        return None
    return p3109(bits, precision, signed, infinity=found[4] == "e")


def _default_named(name: str) -> Fields | None:
    if not (found := re.fullmatch(_LAYOUT + r"(_[a-z_]+)?", name)):
        return None
    exponent_bits, mantissa_bits, bias, facts = found.groups("")
    usual: Nan | None = None if "no_nan" in facts else "ieee"
    nan = next((nan for nan in get_args(Nan) if nan in facts), usual)
    fields = Fields(
        int(exponent_bits),
        int(mantissa_bits),
        int(bias),
        nan,
        infinity=nan == "ieee" or "inf" in facts,
        signed="unsigned" not in facts,
        zero="no_zero" not in facts,
        subnormals="no_subnormals" not in facts,
    )
    return fields if default_name(fields) == name else None
