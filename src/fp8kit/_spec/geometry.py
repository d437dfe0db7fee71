"""Where a scheme's blocks lie in an array, and how many scales they have."""

import functools

from fp8kit._spec.scheme import Scheme, Shape, shared_scheme


def block_at_rank(scheme: Scheme, rank: int) -> Shape:
    """The block's size along each of `rank` axes, with -1 for a whole axis."""
    if scheme.block is None:
        return (-1,) * rank
    return ((1,) * rank + scheme.block)[len(scheme.block) :]


def block_shape(scheme: Scheme, shape: Shape) -> Shape:
    """The size of a whole block of an array of this shape: at least 1, at most the axis."""
    return _fitted(block_at_rank(scheme, len(shape)), tuple(shape))


def scale_shape(scheme: Scheme, shape: Shape) -> Shape:
    """The number of blocks along each axis of an array of this shape."""
    if scheme.block is None:
        return (1,) * len(shape)
    pairs = zip(block_at_rank(scheme, len(shape)), shape, strict=True)
    return tuple(1 if size == -1 else -(-length // size) for size, length in pairs)


def partial_blocks(scheme: Scheme, shape: Shape) -> Shape:
    """The size of the last block, or 0 if it is whole, along each axis that blocks divide."""
    pairs = zip(block_at_rank(scheme, len(shape)), shape, strict=True)
    return tuple(length % size for size, length in pairs if size > 1)


def permuted(scheme: Scheme, axes: Shape) -> Scheme:
    """The scheme of an array whose axes have been put in this order."""
    if scheme.block is None or not axes:
        return scheme
    sizes, format = block_at_rank(scheme, len(axes)), scheme.format
    block = tuple(sizes[axis] for axis in axes)
    rest = scheme.scale_format, scheme.scale_rule, scheme.tensor_scale, scheme.packed
    return shared_scheme((format, format.name, block, *rest))


def packed_axis(scheme: Scheme) -> int:
    """The axis along which a packed scheme's elements share bytes, counted from the end."""
    block = scheme.block or ()
    return [size != 1 for size in block].index(True) - len(block)


def element_shape(scheme: Scheme, stored: Shape) -> Shape:
    """The shape of the elements that data of this shape holds."""
    if not scheme.packed:
        return tuple(stored)
    axis = _axis_within(scheme, stored)
    return (*stored[:axis], 2 * stored[axis], *stored[axis + 1 :])


def stored_shape(scheme: Scheme, shape: Shape) -> Shape:
    """The inverse of `element_shape`. It raises if the elements do not fill whole bytes."""
    if not scheme.packed:
        return tuple(shape)
    axis = _axis_within(scheme, shape)
    if shape[axis] % 2:
        raise ValueError(
            f"two elements share a byte along axis {axis}, whose length {shape[axis]} is odd: "
            "pad the array, or use dataclasses.replace(scheme, packed=False)"
        )
    return (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])


def _axis_within(scheme: Scheme, shape: Shape) -> int:
    if (axis := len(shape) + packed_axis(scheme)) < 0:
        raise ValueError(
            f"shape {tuple(shape)} lacks the axis along which {scheme.block} is packed"
        )
    return axis


@functools.lru_cache(maxsize=1024)
def _fitted(block: Shape, shape: Shape) -> Shape:
    pairs = zip(block, shape, strict=True)
    return tuple(max(1, length if size == -1 else min(size, length)) for size, length in pairs)
