"""Large products in the core, which widens codes straight into the strips that its kernel reads."""

import functools

import numpy as np

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.native.calls import allocate
from fp8kit._backends.native.matrices import Floats, Matrices
from fp8kit._backends.protocol import Array, Parts
from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, is_plain

# Up to this many rows or columns, reading codes straight into registers beats strips of float32.
FEW_ROWS = 64
# With fewer than this, strips would be mostly padding.
LEAST_LINES = 16
# The wide types that each kind of strip holds exactly.
_EXACT_IN = {"float32": ("float16", "bfloat16", "float32"), "bfloat16": ("bfloat16",)}


def element() -> str | None:
    """The type that strips hold on this CPU, or None if large products are left to BLAS."""
    return _core.strip_type(runtime.isa)


def multiply(a: Matrices, b: Matrices, sums: Floats, accumulate: bool) -> bool:
    """Return False if another method suits the operands better, or if the core declines them.

    It does that for bytes that are no codes, and for values or blocks that bfloat16 cannot serve.
    """
    if not (held := element()) or min(sums.shape[-2:]) < LEAST_LINES:
        return False
    coded = [isinstance(x.element, Format) for x in (a, b)]
    wide = [x.element in _EXACT_IN[held] and x.data.dtype.isnative for x in (a, b)]
    if not (any(coded) and sum(coded) + sum(wide) == 2):
        return False
    target = np.empty_like(sums) if accumulate else sums  # the core may give up halfway
    if batch := sums.shape[:-2]:
        a, b = a.broadcast(batch), b.broadcast(batch)
    kinds = (a.element, b.element), (a.scheme, b.scheme)
    packed = settings.pack_product(*kinds, None, True, 1.0, True)
    sides = (a.data, a.scales, a.block), (b.data, b.scales, b.block)
    if _core.multiply(runtime.isa, runtime.threads, packed, *sides, target):
        return False
    if accumulate:
        sums += target
    return True


def multiply_tensors(a: Parts, b: Parts) -> Array | None:
    """`a @ b.T` in float32 for two scaled matrices of torch, or None as `multiply` gives False.

    It is for a training step, which has no time to view them in NumPy.
    """
    (left, _, library), right = a.data, b.data.array
    plan = _plan(a.scheme, b.scheme, left.shape, right.shape, element())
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
    a: Scheme | None, b: Scheme | None, a_shape: Shape, b_shape: Shape, held: str | None
) -> tuple[bytes, Shape, Shape] | None:
    if not (held and a and b and is_plain(a) and is_plain(b)):
        return None
    least = LEAST_LINES if held == "bfloat16" else FEW_ROWS + 1
    if min(a_shape[0], b_shape[0]) < least or not a_shape[1]:
        return None
    packed = settings.pack_product((a.format, b.format), (a, b), None, True, 1.0, True)
    return packed, geometry.block_shape(a, a_shape), geometry.block_shape(b, b_shape)
