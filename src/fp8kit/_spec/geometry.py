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
    return shared_scheme((format, format.name, block, scheme.scale_format, scheme.scale_rule))


@functools.lru_cache(maxsize=1024)
def _fitted(block: Shape, shape: Shape) -> Shape:
    pairs = zip(block, shape, strict=True)
    return tuple(max(1, length if size == -1 else min(size, length)) for size, length in pairs)
