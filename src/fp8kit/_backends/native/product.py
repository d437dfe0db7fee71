"""Runs a matrix product on the CPU, by the methods that `methods.py` chooses."""

import math

import numpy as np

from fp8kit._backends.native import _core, methods, panels, runtime, settings
from fp8kit._backends.native.matrices import Floats, Matrices
from fp8kit._spec.accumulator import Accumulator, Emulation
from fp8kit._spec.format import Format


def in_float32(a: Matrices, b: Matrices, sums: Floats, blas: panels.Blas) -> None:
    """Overwrite `sums` with the products of a's lines and b's."""
    shares_b = sums.ndim > 2 and math.prod(b.shape[:-2]) == 1
    if shares_b and (stacked := a.stacked() or _widened_if_small(a).stacked()):
        return in_float32(stacked, b.first(), sums.reshape(stacked.shape[0], -1), blas)
    left, right = a.factor, b.factor
    if left.element is None and right.is_narrow:
        left = (a := _widened_if_small(a)).factor
    if right.element is None and left.is_narrow:
        right = (b := _widened_if_small(b)).factor
    for call, swaps, packs in methods.choose(left, right):
        if not swaps:
            factors = (a.along_k(), b.packed(packs)) if packs else (a, b)
            if _call(call, *factors, sums):
                return None
        elif _call(call, b, a, transposed := np.empty(sums.mT.shape, np.float32)):
            return np.copyto(sums, transposed.mT)
    # This also words any error.
    return _core.call_in_default_mode(lambda: panels.multiply(a, b, sums, blas))


def emulate(a: Matrices, b: Matrices, sums: Floats, emulation: Emulation) -> None:
    """Continue `sums` as an `Accumulator` or a tensor core would. No factor may be packed."""
    a, b = (x if _is_emulated_in_place(x) else _widened(x) for x in (a, b))
    method = "accumulator" if isinstance(emulation.adder, Accumulator) else "tensor_core"
    kinds = (a.element, b.element), (a.scheme, b.scheme)
    if not _call(settings.pack_product(method, *kinds, emulation), a, b, sums):
        _widened(a), _widened(b)  # which raises for the bad code that the core has met


def _is_emulated_in_place(x: Matrices) -> bool:
    return isinstance(x.element, Format) or x.data.dtype == np.float32


def _call(packed: bytes, a: Matrices, b: Matrices, sums: Floats) -> bool:
    """Return False if the core declines."""
    if batch := sums.shape[:-2]:
        a, b = a.broadcast(batch), b.broadcast(batch)
    left, right = ((x.data, x.scales, x.tensor_scale, x.block) for x in (a, b))
    return not _core.multiply(runtime.isa, runtime.threads, packed, left, right, sums)


def _widened_if_small(x: Matrices) -> Matrices:
    if math.prod(x.shape) > methods.MOST_WIDENED or x.packed_axis == -2:
        return x
    return _widened(x)


def _widened(x: Matrices) -> Matrices:
    return Matrices.of_floats(x.widen(np.empty(x.shape, np.float32)))
