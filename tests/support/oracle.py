"""The reference's answers for whole arrays.

A deterministic rounding is constant between a format's values and midpoints, so the reference is
asked once for each of those and once for each gap, and inputs are looked up.
"""

import functools
import itertools
import math

import numpy as np

from fp8kit._spec import cast, reference
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS

DETERMINISTIC = list(cast.DETERMINISTIC)
# "infinity" differs from these only in an unsigned format without Inf, and is tested apart.
MODES = list(itertools.product(ROUNDINGS, [mode for mode in OVERFLOWS if mode != "infinity"]))
IN_GFLOAT = {
    "nearest_even": "TiesToEven",
    "nearest_away": "TiesToAway",
    "toward_zero": "TowardZero",
    "toward_positive": "TowardPositive",
    "toward_negative": "TowardNegative",
    "stochastic": "StochasticFastest",
}


def options(rounding, overflow, random):
    bits = {"random_bits": random} if rounding == "stochastic" else {}
    return {"rounding": rounding, "overflow": overflow, **bits}


@functools.cache
def ladder(format):
    """Zero, each finite magnitude, and the one that would come next."""
    return np.unique([0.0] + [format._magnitude(code) for code in range(format._max_code + 2)])


@functools.cache
def breakpoints(format):
    steps = ladder(format)
    return np.unique([*steps, *(steps[1:] + steps[:-1]) / 2, math.inf])


@functools.cache
def _answers(format, rounding, overflow, max_code):
    """By sign: the code at each breakpoint and just above it. Just above Inf stands for NaN."""
    probes = [p for at in breakpoints(format).tolist() for p in (at, math.nextafter(at, math.inf))]
    probes[-1] = math.nan if format.nan else 0.0
    return np.array(
        [
            [
                reference.encode(math.copysign(p, sign), format, rounding, overflow, 0, max_code)
                for p in probes
            ]
            for sign in (1, -1)
        ],
        np.uint8,
    )


def widen(x):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(x).astype(np.float64)


def encoder(x, format):
    """A function from the cast options to x's codes."""
    x = widen(x)
    points, magnitude = breakpoints(format), np.abs(x)
    below = np.searchsorted(points, magnitude, "right") - 1
    where = np.signbit(x).astype(int), 2 * below + (magnitude != points[below])

    def codes(rounding="nearest_even", overflow="nonfinite", random=None, max_code=None):
        if rounding != "stochastic":
            return _answers(format, rounding, overflow, max_code)[where]
        steps = ladder(format)
        step = np.minimum(np.searchsorted(steps, magnitude, "right") - 1, len(steps) - 2)
        with np.errstate(over="ignore", invalid="ignore"):
            position = (magnitude - steps[step]) / np.diff(steps)[step]
            up = np.floor(position * 65536) + random >= 65536
        # The chosen neighbour is exact, so any rounding then gives its code.
        keep = ~np.isfinite(x) | (magnitude == 0) | ((x < 0) & (not format.zero))
        lowest = steps[0 if format.zero else 1]
        chosen = np.where(keep, x, np.copysign(np.maximum(steps[step + up], lowest), x))
        return encoder(chosen, format)("nearest_even", overflow, None, max_code)

    return codes


def encode(x, format, *options, **named):
    return encoder(x, format)(*options, **named)


def random_bits(seed, offset, shape):
    bits = [reference.random_bits(seed, offset + i) for i in range(math.prod(shape))]
    return np.array(bits, np.uint16).reshape(shape)


def blocks(shape, block):
    """The scales' shape, and each block's index in them with its slices."""
    block = (-1,) * len(shape) if block is None else ((1,) * len(shape) + block)[len(block) :]
    cuts = [
        [slice(None)] if size == -1 else [slice(at, at + size) for at in range(0, length, size)]
        for length, size in zip(shape, block, strict=True)
    ]
    scale_shape = tuple(map(len, cuts))
    return scale_shape, zip(np.ndindex(scale_shape), itertools.product(*cuts), strict=True)


def quantize(x, scheme, rounding="nearest_even", random=None, scale=None):
    """Codes, float32 scales, and each element's scale. NumPy does the float32 division."""
    x, top = widen(x), np.finfo(np.float32).max
    x = np.where(np.isfinite(x), np.clip(x, -top, top), x).astype(np.float32)
    scale_shape, pieces = blocks(x.shape, scheme.block)
    scales, each = np.empty(scale_shape, np.float32), np.empty(x.shape, np.float32)
    for index, piece in pieces:
        if scale is None:
            value = reference.block_scale([float(np.abs(x[piece]).max(initial=0))], scheme)
        else:
            given = reference.to_float(float(np.broadcast_to(scale, scale_shape)[index]))
            value = reference.round_scale(given, scheme.scale_format)
        scales[index] = each[piece] = value
    with np.errstate(all="ignore"):
        quotient = np.where(np.isfinite(x), np.clip(x / each, -top, top), x)
    quotient = np.where(np.isnan(each), 0, quotient)
    return encode(quotient, scheme.format, rounding, "propagate", random), scales, each
