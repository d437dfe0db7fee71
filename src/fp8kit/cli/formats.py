"""`fp8kit formats`."""

import math

from fp8kit._spec.catalogue import WIDE_FORMATS
from fp8kit._spec.format import Format, formats
from fp8kit.cli.table import print_table

HEADINGS = ("name", "S.E.M", "bias", "max", "normal", "smallest", "Inf", "NaN")


def list_formats() -> None:
    """List the built-in formats with their limits."""
    print_table([HEADINGS, *map(describe, [*formats(), *map(Format.of, WIDE_FORMATS)])])
    print("\nNames such as e5m6, and P3109's at other widths, such as binary12p7se, work too.")


def describe(format: Format) -> tuple[str, ...]:
    """A format's cells under `HEADINGS`."""
    return (
        format.name,
        f"{format.signed:d}.{format.exponent_bits}.{format.mantissa_bits}",
        str(format.bias),
        f"{format.max:g}",
        f"2^{math.log2(format.smallest_normal):.0f}",
        f"2^{math.log2(format.smallest_subnormal):.0f}",
        "yes" if format.infinity else "no",
        format.nan or "none",
    )
