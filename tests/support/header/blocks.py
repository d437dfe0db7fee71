"""Blocks that are hard to quantize, and their bytes as the C++ header lays them out."""

import numpy as np

import fp8kit as fp8

from support import oracle

TOP = np.finfo(np.float32).max
# Under the first two a block's whole scale can round to zero, and under the last two it overflows.
TENSOR_SCALES = np.float32(
    [2**-149, 3 * 2**-149, 1e-40, 2**-126, 1.7e-37, 3.3e-4, 1 / 3, 1, 1 - 2**-24, 77.7, 1e36, TOP]
)


def mx_scheme(format, rule):
    packed = format == "e2m1fn"
    return fp8.Scheme(format, (1, 32), scale_format="e8m0fnu", scale_rule=rule, packed=packed)


def _near(values, steps):
    """Magnitudes as float32, each moved by some units in the last place."""
    bits = np.minimum(values, TOP).astype(np.float32).view(np.int32) + steps
    return np.clip(bits, 0, TOP.view(np.int32)).astype(np.int32).view(np.float32)


def hard(scheme, scales):
    """A block in each row. Most have a scale at or beside one of `scales`, and elements at or
    beside the format's values and ties."""
    rng, size, format = np.random.default_rng(0), scheme.block[-1], scheme.format
    # The largest magnitudes at which a rule turns to the next scale.
    turns = np.outer(scales, [format.max, 2 ** np.floor(np.log2(format.max))]).ravel()
    amax = _near(turns[:, None], np.arange(-2, 3)).reshape(-1, 1)
    points = oracle.breakpoints(format)
    x = np.repeat(scales, 10)[:, None] * rng.choice(points[points <= format.max], (len(amax), size))
    x = np.minimum(_near(x, rng.integers(-1, 2, x.shape)), amax)
    x[np.arange(len(x)), rng.integers(0, size, len(x))] = amax[:, 0]

    # Any bits at all, then subnormals of each length, and zeros.
    anything = rng.integers(0, 0x7F800000, (200, size), np.int32)
    tiny = anything >> 8 + np.arange(200, dtype=np.int32)[:, None] % 24
    x = np.concatenate([x, anything.view(np.float32), tiny.view(np.float32)])
    # NaN and Inf in each place, and blocks of nothing else.
    for special in np.uint32([0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF]).view(np.float32):
        spoiled = np.where(np.eye(size, dtype=bool), special, x[rng.integers(0, len(x), size)])
        x = np.concatenate([x, spoiled, np.full((1, size), special)])
    return (x.view(np.uint32) | rng.integers(0, 2, x.shape, np.uint32) << 31).view(np.float32)


def every_product(scheme, **given):
    """An array with every byte of elements under every code of a scale."""
    data = np.arange(256 if scheme.packed else len(scheme.format.values), dtype=np.uint8)
    data = data.reshape(-1, scheme.block[-1] >> scheme.packed)
    codes = np.arange(256, dtype=np.uint8).repeat(len(data))[:, None]
    scale = codes.view(fp8.Format.of(scheme.scale_format).dtype)
    return fp8.ScaledArray(np.tile(data, (256, 1)), scale, scheme, **given)


def stored(scaled):
    """Each block's elements, and then its scale."""
    return np.hstack([scaled.data.view(np.uint8), scaled.scale.view(np.uint8)])
