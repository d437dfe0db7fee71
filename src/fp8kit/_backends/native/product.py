"""Chooses how a matrix product is computed on the CPU."""

import math

import numpy as np

from fp8kit._backends.native import _core, panels, runtime, settings, strips
from fp8kit._backends.native.calls import factor_of, plain_words, report
from fp8kit._backends.native.matrices import Floats, Matrices
from fp8kit._backends.protocol import Parts
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Emulation
from fp8kit._spec.format import Format

# A few rows are widened whole, so they may hold no more elements than this.
_MOST_WIDENED = 1 << 21
# In a batch, matrices with fewer elements than this are not worth a call of the core each.
_LEAST_ALONE = 1 << 16


def in_float32(a: Matrices, b: Matrices, sums: Floats, accumulate: bool, blas: panels.Blas) -> None:
    """Add the product to `sums` if `accumulate`, or else overwrite them."""
    if sums.ndim > 2 and math.prod(b.data.shape[:-2]) == 1:
        rows = math.prod(a.data.shape[:-1])
        stacked = a.stacked()
        if not stacked and _are_few(rows, a):
            stacked = Matrices.of_floats(_widened(a)).stacked()
        if stacked:
            return in_float32(stacked, _matrix(b), sums.reshape(rows, -1), accumulate, blas)
    *batch, rows, columns = sums.shape
    few, many, target = (a, b, sums) if rows <= columns else (b, a, sums.mT)
    streams = _are_few(min(rows, columns), few) and _can_stream(many)
    if (not streams or strips.element() == "bfloat16") and strips.multiply(a, b, sums, accumulate):
        return None
    if not streams:
        return panels.multiply(a, b, sums, accumulate, blas)  # which also words any error
    if not accumulate:
        sums.fill(0)
    for index in np.ndindex(*batch):
        _stream(_widened(_matrix(few, index)), _matrix(many, index), target[index])
    return None


class Streamer:
    """Multiplies float32 rows by one fixed matrix of codes, with the dispatch done only once."""

    def __init__(self, w: Parts) -> None:
        data, format, library = w.data
        assert isinstance(format, Format)
        self._format, (self._outer, self._depth) = format, w.shape
        self._few = self._most = min(strips.FEW_ROWS * self._depth, _MOST_WIDENED)
        if strips.element() == "float32":
            self._most = _MOST_WIDENED
        self._most_bfloat16 = self._most
        if strips.element() == "bfloat16" and not (w.scheme and w.scheme.packed):
            self._most_bfloat16 = min(self._most, (strips.LEAST_LINES - 1) * self._depth)
        kinds, factor = (("float32", format), (None, w.scheme)), factor_of(w.tensor_scale, library)
        self._settings = [
            settings.pack_product(*kinds, None, True, factor, in_strips)
            for in_strips in (False, True)
        ]
        self._side = library.host(data), plain_words(library.host(w.scale)), w.block
        self._one = np.ones((1, 1), np.float32)

    @staticmethod
    def of(w: Parts) -> "Streamer | None":
        """For a scaled matrix (out, in), if its codes lie along K in memory."""
        assert w.scheme is not None
        if w.scheme.packed and geometry.packed_axis(w.scheme) != -1:
            return None
        return Streamer(w) if w.data.library.host(w.data.array).strides[1] == 1 else None

    def takes(self, shape: tuple[int, ...], is_bfloat16: bool = False) -> bool:
        """Whether this is the quickest way for activations of this shape."""
        most = self._most_bfloat16 if is_bfloat16 else self._most
        return 0 < math.prod(shape) <= most and shape[-1:] == (self._depth,)

    def __call__(self, x: Floats) -> Floats:
        """`x @ w.T`, where all of x's axes but the last count as rows."""
        rows = np.ascontiguousarray(x).reshape(-1, self._depth)
        sums = np.zeros((len(rows), self._outer), np.float32)
        left, packed = (rows, self._one, rows.shape), self._settings[rows.size > self._few]
        if found := _core.multiply(runtime.isa, runtime.threads, packed, left, self._side, sums):
            report(found, self._format, self._format)
        return sums.reshape(*x.shape[:-1], self._outer)


def emulate(a: Matrices, b: Matrices, sums: Floats, emulation: Emulation) -> None:
    """Continue `sums` as a tensor core would."""
    a, b = (each.broadcast(sums.shape[:-2]) for each in (a, b))
    _call(a, b, sums, emulation, along_k=True)


def _are_few(rows: int, x: Matrices) -> bool:
    return rows <= strips.FEW_ROWS and rows * x.data.shape[-1] <= _MOST_WIDENED


def _can_stream(w: Matrices) -> bool:
    *batch, outer, depth = w.data.shape
    return (
        isinstance(w.element, Format)
        and w.data.strides[-1 if w.is_along_k else -2] == 1
        and (not batch or outer * depth >= _LEAST_ALONE)
    )


def _stream(x: Floats, w: Matrices, target: Floats) -> None:
    scales = np.asarray(w.scales, order="C" if w.is_along_k else "F")
    sums = np.ascontiguousarray(target)
    _call(Matrices.of_floats(x), w._replace(scales=scales), sums, None, w.is_along_k)
    if sums is not target:
        target[...] = sums


def _call(
    a: Matrices, b: Matrices, sums: Floats, emulation: Emulation | None, along_k: bool
) -> None:
    packed = settings.pack_product((a.element, b.element), (a.scheme, b.scheme), emulation, along_k)
    sides = (a.data, a.scales, a.block), (b.data, b.scales, b.block)
    findings = _core.multiply(runtime.isa, runtime.threads, packed, *sides, sums)
    assert isinstance(b.element, Format)
    report(findings, b.element, b.element)


def _widened(x: Matrices) -> Floats:
    return x.widen(np.empty(x.data.shape, np.float32))


def _matrix(x: Matrices, index: tuple[int, ...] | None = None) -> Matrices:
    """One matrix of the batch, by default the first."""
    if index:
        whole = (slice(0, size) for size in x.data.shape[-2:])
        x = x.part((*(slice(at, at + 1) for at in index), *whole))
    first = (0,) * (x.data.ndim - 2)
    return x._replace(data=x.data[first], scales=x.scales[first], block=x.block[-2:])
