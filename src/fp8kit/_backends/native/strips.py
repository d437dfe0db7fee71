"""Large products in the core, which widens codes straight into the strips that its kernel reads."""

import functools

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.native.calls import allocate
from fp8kit._backends.native.matrices import Floats, Matrices
from fp8kit._backends.protocol import Array, Parts
from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, is_plain

# Up to this many rows or columns, it is quicker to read codes straight into registers.
FEW_ROWS = 64
# With fewer than this, strips would be mostly padding.
_LEAST_LINES = 16
_FLOATS = ("float16", "bfloat16", "float32")


def are_preferred() -> bool:
    """Whether this CPU has a kernel for strips, and no wider vectors that BLAS could use."""
    return _core.prefers_strips(runtime.isa)


def multiply(a: Matrices, b: Matrices, sums: Floats, accumulate: bool) -> bool:
    """Return False if BLAS suits the operands better, or if one holds bytes that are no codes."""
    coded = [isinstance(x.element, Format) for x in (a, b)]
    wide = [x.element in _FLOATS and x.data.dtype.isnative for x in (a, b)]
    readable = any(coded) and sum(coded) + sum(wide) == 2
    if not (are_preferred() and readable and min(sums.shape[-2:]) >= _LEAST_LINES):
        return False
    if batch := sums.shape[:-2]:
        a, b = a.broadcast(batch), b.broadcast(batch)
    kinds = (a.element, b.element), (a.scheme, b.scheme)
    packed = settings.pack_product(*kinds, None, True, 1.0, True, accumulate)
    sides = (a.data, a.scales, a.block), (b.data, b.scales, b.block)
    return not _core.multiply(runtime.isa, runtime.threads, packed, *sides, sums)


def multiply_tensors(a: Parts, b: Parts) -> Array | None:
    """`a @ b.T` in float32 for two scaled matrices of torch, or None as `multiply` gives False.

    It is for a training step, which has no time to view them in NumPy.
    """
    (left, _, library), right = a.data, b.data.array
    plan = _plan(a.scheme, b.scheme, left.shape, right.shape) if are_preferred() else None
    if plan is None:
        return None
    memory, (packed, a_block, b_block) = library.memory, plan
    sums = allocate(library, (left.shape[0], right.shape[0]), "float32")[0]
    sides = (memory(left), memory(a.scale), a_block), (memory(right), memory(b.scale), b_block)
    return (
        None if _core.multiply(runtime.isa, runtime.threads, packed, *sides, memory(sums)) else sums
    )


@functools.lru_cache(maxsize=256)
def _plan(
    a: Scheme | None, b: Scheme | None, a_shape: Shape, b_shape: Shape
) -> tuple[bytes, Shape, Shape] | None:
    if not (a and b and is_plain(a) and is_plain(b)):
        return None
    if min(a_shape[0], b_shape[0]) <= FEW_ROWS or not a_shape[1]:
        return None
    packed = settings.pack_product((a.format, b.format), (a, b), None, True, 1.0, True, False)
    return packed, geometry.block_shape(a, a_shape), geometry.block_shape(b, b_shape)
