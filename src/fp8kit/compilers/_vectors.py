"""Hard inputs with their expected codes, for test benches in any language."""

import math

import numpy as np

from fp8kit._ops.arguments import require_word
from fp8kit._spec import reference
from fp8kit._spec.cast import Overflow, Rounding, make_cast
from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.format import FormatLike, byte_format
from fp8kit._spec.hard_inputs import hard_inputs


def vectors(
    format: FormatLike,
    source: FloatLike = "float32",
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: int | None = None,
) -> str:
    """CSV with a header: `bits,value,code`, or `bits,value,random,code` for stochastic rounding.

    `value` is the input in decimal, which reads back exactly as a float64, and the other columns
    are hexadecimal. `random` is the stream of `seed` (0 by default) in row order, so a bench can
    either feed it in or check its own generator as well.
    """
    format, source = byte_format(format, "vectors"), float_of("source", source)
    make_cast(format, rounding, overflow)
    stochastic = rounding == "stochastic"
    if seed is not None and not stochastic:
        raise ValueError(f"`seed` needs `rounding='stochastic'`; got {rounding!r}")
    seed = require_word("seed", 0 if seed is None else seed)

    x = hard_inputs(format, source)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        values = x.astype(np.float64).tolist()
    lines = ["bits,value,random,code" if stochastic else "bits,value,code"]
    for row, (bits, value) in enumerate(zip(x.view(f"u{x.itemsize}"), values, strict=True)):
        value = math.copysign(value, -1 if bits >> 8 * x.itemsize - 1 else 1)  # NaN's sign too
        random = reference.random_bits(seed, row) if stochastic else 0
        code = reference.encode(value, format, rounding, overflow, random)
        fields = [f"0x{bits:0{2 * x.itemsize}x}", _decimal(value), f"0x{code:02x}"]
        if stochastic:
            fields.insert(2, f"0x{random:04x}")
        lines.append(",".join(fields))
    return "\n".join(lines) + "\n"


def _decimal(value: float) -> str:
    return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(value)
