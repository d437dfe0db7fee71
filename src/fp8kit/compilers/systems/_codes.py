"""The bytes that a rule gives: our own cast, with the rule's departures from it."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.protocol import Operand
from fp8kit._ops.casts import encode
from fp8kit._spec.cast import Cast
from fp8kit.compilers.systems._table import Rule


def host_copy(x: Operand) -> npt.NDArray[Any]:
    """A flat NumPy copy of an array of any library and device."""
    memory = x.library.host(x.array.detach().cpu() if x.library.name == "torch" else x.array)
    if x.library is not NUMPY:
        memory = memory.view(NUMPY.dtype(x.element))
    return memory.astype(memory.dtype.newbyteorder("=")).ravel()


def codes_of(
    x: npt.NDArray[Any], rule: Rule, cast: Cast, seed: int | None
) -> npt.NDArray[np.uint8]:
    """The codes of a flat array."""
    format, values = cast.format, x.astype(np.float64)
    is_nan = np.isnan(values)
    if rule.drops_sign:  # through unsigned integers, which hold the magnitude of the lowest
        x = np.abs(x).astype(f"u{x.itemsize}") if x.dtype.kind == "i" else np.abs(x)
    if rule.nan:
        x = np.where(is_nan, np.zeros_like(x), x)
    codes: npt.NDArray[np.uint8] = encode(
        x, format, rounding=cast.rounding, overflow=cast.overflow, seed=seed
    )
    if rule.nan:
        codes[is_nan] = np.where(np.signbit(values[is_nan]), rule.nan[1], rule.nan[0])
    if rule.keeps_payload:
        mantissa = values[is_nan].view(np.uint64) % 2**52
        codes[is_nan] |= (mantissa >> 52 - format.mantissa_bits).astype(np.uint8)
    if rule.subnormals:
        small = np.abs(values) < 2.0**-126
        codes[small] = encode(x[small], format, rounding=rule.subnormals, overflow=cast.overflow)
    if cast.overflow == "nonfinite" and rule.strict_range:
        size = np.abs(values)
        outside = (size > format.max) | ((size < format.smallest_subnormal) & (not format.zero))
        codes[outside] = encode(np.copysign(np.inf, values[outside]), format)
    elif not format.zero:
        codes[values == 0] = 0
    return codes
