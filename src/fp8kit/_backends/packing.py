"""Two codes to a byte, the even one in the low half, for uint8 arrays of any library."""

from fp8kit._backends.protocol import Array


def _every_other(axis: int, start: int) -> tuple[object, ...]:
    return ..., slice(start, None, 2), *[slice(None)] * (-axis - 1)


def pack(codes: Array, axis: int) -> Array:
    """Half as long along an axis, which counts from the end."""
    return codes[_every_other(axis, 0)] | codes[_every_other(axis, 1)] << 4


def unpack(packed: Array, axis: int, stack: Array) -> Array:
    """The inverse of `pack`. `stack` is that function of the array's library."""
    shape = list(packed.shape)
    shape[axis] *= 2
    return stack([packed & 15, packed >> 4], axis=axis).reshape(shape)
