"""A float32 product by BLAS, of factors that are widened one panel at a time."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from fp8kit._backends.native import runtime
from fp8kit._backends.native.matrices import Floats, Matrices

# BLAS repacks what it is given, so smaller panels cost speed.
_PANEL = 1 << 21  # elements
_LONGEST = 2048  # along K
_SHARED = 1 << 16  # elements; BLAS's other threads also read a panel of this size or more
_LINE = 16  # elements of a cache line

Blas = Callable[[Floats, Floats, Floats], None]


def multiply(a: Matrices, b: Matrices, sums: Floats, blas: Blas) -> None:
    """Overwrite `sums` with the products of a's lines and b's."""
    if max(math.prod(a.shape), math.prod(b.shape)) <= _PANEL:
        return blas(_Panel().holding(a), _Panel().holding(b).mT, sums)
    *batch, rows, columns = sums.shape
    depth = a.shape[-1]
    length = min(depth, max(_LONGEST, _PANEL // max(rows, columns)))
    height, width = (min(size, _PANEL // length) for size in (rows, columns))
    if length < depth:  # the sums of a pair of panels need room too
        height, width = min(height, _LONGEST), min(width, _PANEL // min(height, _LONGEST))
    room = _PANEL // max(height * length, width * length, height * width)
    stacks: list[Iterator[slice]] = []
    for axis, size in reversed(list(enumerate(batch))):
        stacks.insert(0, _spans(size, max(1, room), a.block[axis], b.block[axis]))
        room //= size

    left, right, product = _Panel(), _Panel(), _Panel()
    steps = _spans(depth, length, a.block[-1], b.block[-1])
    for *stack, k, n in itertools.product(*stacks, steps, _spans(columns, width, b.block[-2])):
        weights = right.holding(b.part((*stack, n, k))).mT
        for m in _spans(rows, height, a.block[-2]):
            inputs, target = left.holding(a.part((*stack, m, k))), sums[*stack, m, n]
            if k.start:
                blas(inputs, weights, more := product.shaped(target.shape))
                target += more
            else:
                blas(inputs, weights, target)
    return None


def _spans(length: int, most: int, *blocks: int) -> Iterator[slice]:
    """Cut an axis so that, for each block size, a span starts a block or lies inside one."""
    start = 0
    while start < length:
        stop = min(start + most, length)
        for block in blocks:
            if block > 1 and start % block:
                stop = min(stop, start - start % block + block)
            elif start + block <= stop < length:
                stop -= stop % block
        yield slice(start, stop)
        start = stop


class _Panel:
    """An aligned float32 buffer, reused for each part of an operand."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)

    def shaped(self, shape: tuple[int, ...]) -> Floats:
        if (size := math.prod(shape)) > self._memory.size:
            memory = np.empty(size + _LINE, np.float32)
            self._memory = memory[-memory.__array_interface__["data"][0] // 4 % _LINE :]
        return self._memory[:size].reshape(shape)

    def holding(self, part: Matrices) -> Floats:
        """The part's float32 values, in its own memory order, so that widening never transposes."""
        if not part.is_along_k:
            return self._widened(part.swapped()).mT
        return self._widened(part)

    def _widened(self, part: Matrices) -> Floats:
        data, (*_, row, step) = part.data, part.data.strides
        is_strided = step != 4 or row < 4 * data.shape[-1] or min(data.strides) < 0
        if data.dtype == np.float32 and data.flags.aligned and not is_strided:
            return data
        return part.widen(self.shaped(part.shape), runtime.threads > 1 and data.size >= _SHARED)
