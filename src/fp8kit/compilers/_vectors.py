"""Hard inputs with their expected results, for test benches in any language."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.arguments import require_word
from fp8kit._spec import reference
from fp8kit._spec.cast import ROUNDINGS, Overflow, Rounding, make_cast
from fp8kit._spec.elements import FloatLike, element_of, float_of
from fp8kit._spec.format import Format, FormatLike, byte_format
from fp8kit._spec.hard_inputs import hard_inputs
from fp8kit._spec.options import require_choice


def vectors(
    format: FormatLike,
    source: FormatLike | FloatLike = "float32",
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: int | None = None,
) -> str:
    """CSV with a header: `bits,value,code`, or `bits,value,random,code` for stochastic rounding.

    `value` is the input in decimal, which reads back exactly as a float64, and the other columns
    are hexadecimal. `random` is the stream of `seed` (0 by default) in row order, so a bench can
    either feed it in or check its own generator as well. A source that is a format gives each of
    its codes, except for NaN where the target has none.
    """
    format, element = byte_format(format, "vectors"), element_of(source)
    make_cast(format, rounding, overflow)
    random_of = random_stream(rounding, seed)
    if isinstance(element, Format):
        words = np.flatnonzero(~np.isnan(element.values) | bool(format.nan)).astype(np.uint8)
        values = element.values[words]
    else:
        words = hard_inputs(format, float_of("source", element))
        with np.errstate(invalid="ignore"):  # signalling NaNs
            signs = np.where(words.view(f"i{words.itemsize}") < 0, -1, 1)  # NaN's too
            values = np.copysign(words.astype(np.float64), signs)
    rows = []
    for at, value in enumerate(values.tolist()):
        row, random = (
            {"bits": hexadecimal(words[at : at + 1]), "value": decimal(value)},
            random_of(at),
        )
        if rounding == "stochastic":
            row["random"] = hexadecimal(np.uint16(random))
        code = reference.encode(value, format, rounding, overflow, random)
        rows.append(row | {"code": hexadecimal(np.uint8(code))})
    return as_csv(rows)


def widening_vectors(format: Format, target: str) -> str:
    """CSV with the header `code,value,bits`: each code, its value, and that in a float type."""
    rows = []
    for code, value in enumerate(format.values.tolist()):
        if target == "float64":
            word = np.array(value, NUMPY.dtype(target))
        else:
            wide = Format.of(target)
            word = np.array(reference.encode(value, wide), wide._code_type)
        rows.append(
            {
                "code": hexadecimal(np.uint8(code)),
                "value": decimal(value),
                "bits": hexadecimal(word),
            }
        )
    return as_csv(rows)


def random_stream(rounding: Rounding, seed: int | None) -> Callable[[int], int]:
    """From an element's index to its random bits, which are 0 unless the rounding uses them."""
    require_choice("rounding", rounding, ROUNDINGS)
    if rounding != "stochastic":
        if seed is not None:
            raise ValueError(f"`seed` needs `rounding='stochastic'`; got {rounding!r}")
        return lambda index: 0
    key = require_word("seed", 0 if seed is None else seed)
    return lambda index: reference.random_bits(key, index)


def hexadecimal(one: Any) -> str:
    """The bits of a NumPy scalar, or of an array with one element."""
    return f"0x{one.view(f'u{one.itemsize}').item():0{2 * one.itemsize}x}"


def decimal(value: float) -> str:
    """Text that reads back as the same float64, and keeps the sign of NaN."""
    return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(value)


def as_csv(rows: Sequence[dict[str, str]]) -> str:
    """Rows with the same keys, none of which needs quoting."""
    return "".join(",".join(cells) + "\n" for cells in (rows[0], *(row.values() for row in rows)))
