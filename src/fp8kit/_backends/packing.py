"""How 4-bit codes and their scales lie in memory, for arrays of any library.

`xp` is that library's module of functions. Nothing here checks its arguments.
"""

from types import ModuleType

import numpy as np

from fp8kit._backends.protocol import Array
from fp8kit._spec.scheme import Shape

BAND, GROUP = 128, 4  # the rows and columns of a swizzled tile


def _every_other(axis: int, start: int) -> tuple[object, ...]:
    return ..., slice(start, None, 2), *[slice(None)] * (-axis - 1)


def pack(codes: Array, axis: int = -1) -> Array:
    """Two uint8 codes to a byte along an axis, which counts from the end. The even one is low."""
    if type(codes) is np.ndarray and axis == -1:  # several times as fast as strided bytes
        pairs = np.ascontiguousarray(codes).view("<u2")
        return (pairs | pairs >> 4).astype(np.uint8)
    return codes[_every_other(axis, 0)] | codes[_every_other(axis, 1)] << 4


def unpack(packed: Array, axis: int = -1, xp: ModuleType = np) -> Array:
    """The inverse of `pack`."""
    if type(packed) is np.ndarray and axis == -1:
        pairs = packed.astype("<u2", order="C")
        return ((pairs << 4 | pairs) & 0x0F0F).astype("<u2", copy=False).view(np.uint8)
    shape = list(packed.shape)
    shape[axis] *= 2
    return xp.stack([packed & 15, packed >> 4], axis=axis).reshape(shape)


def swap_nibbles(packed: Array) -> Array:
    """Between our order and the one with the even code in the high half of its byte."""
    return packed << 4 | packed >> 4


def swizzled_shape(shape: Shape) -> Shape:
    """That of matrices of scales, padded to whole tiles."""
    *batch, rows, columns = shape
    return (*batch, rows + -rows % BAND, columns + -columns % GROUP)


def pad_to_tiles(scales: Array, xp: ModuleType = np) -> Array:
    """Matrices in their `swizzled_shape`, filled up with zeros."""
    for axis, size in zip((-2, -1), swizzled_shape(scales.shape)[-2:], strict=True):
        missing = list(scales.shape)
        missing[axis] = size - missing[axis]
        if missing[axis]:
            zeros = xp.broadcast_to(xp.zeros_like(scales[..., :1, :1]), missing)
            scales = xp.concatenate([scales, zeros], axis=axis)
    return scales


def swizzle(scales: Array, xp: ModuleType = np) -> Array:
    """Matrices of scales in the order in which Blackwell's tensor cores read them."""
    *batch, rows, columns = shape = swizzled_shape(scales.shape)
    tiles = pad_to_tiles(scales, xp).reshape(*batch, rows // BAND, 4, 32, columns // GROUP, GROUP)
    return xp.swapaxes(tiles, -4, -2).reshape(shape)


def unswizzle(swizzled: Array, shape: Shape, xp: ModuleType = np) -> Array:
    """The matrices of this shape that `swizzle` was given. Their padding is sliced off."""
    *batch, rows, columns = padded = swizzled_shape(shape)
    tiles = swizzled.reshape(*batch, rows // BAND, columns // GROUP, 32, 4, GROUP)
    return xp.swapaxes(tiles, -4, -2).reshape(padded)[..., : shape[-2], : shape[-1]]
