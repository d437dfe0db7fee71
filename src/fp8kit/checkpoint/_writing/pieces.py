"""Holds a producer to its contract. A breach would otherwise give a file that looks sound."""

import threading
from typing import NoReturn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._files import FileTensor


class Pieces:
    """The rectangles of one layer that have been produced so far."""

    def __init__(self, layer: FileTensor, scheme: Scheme) -> None:
        self._layer, self._scheme = layer, scheme
        self._block = geometry.block_shape(scheme, layer.shape)
        self._lock = threading.Lock()
        self._runs: list[tuple[int, int]] = []  # the start and the end of each, in C order
        self._count = 0
        self._shared: dict[tuple[int, int], float | None] = {}  # the scales that pieces share

    def require_fit(self, piece: ScaledArray, corner: tuple[int, int]) -> None:
        """Raise unless a piece fits its layer and has the same scales as the others."""
        if piece.scheme != self._scheme:
            self._refuse(f"has the scheme {piece.scheme!r}, not {self._scheme!r}")
        (row, column), (height, width), stride = corner, piece.shape, self._layer.shape[1]
        end = (row + height - 1) * stride + column + width
        one_block = self._block == self._layer.shape
        is_flat = one_block and height == 1
        if min(corner) < 0 or end > self._layer.size or (column + width > stride and not is_flat):
            self._refuse(f"at {corner} lies outside it")
        divides = one_block or self._divides_blocks(corner, piece.shape)
        with self._lock:
            if divides:
                self._require_same_scales(piece, corner)
            whole = None if piece.tensor_scale is None else float(piece.tensor_scale)
            if self._shared.setdefault((-1, -1), whole) != whole:
                self._refuse(f"at {corner} has another tensor scale than the rest")

    def add(self, piece: ScaledArray, corner: tuple[int, int]) -> bool:
        """Count a piece that fits, and say whether it is the last. Raise if any overlap."""
        (row, column), (height, width), stride = corner, piece.shape, self._layer.shape[1]
        start, end = row * stride + column, (row + height - 1) * stride + column + width
        runs = [(start, end)]
        if height > 1 and width < stride:
            runs = [(first, first + width) for first in range(start, end, stride)]
        with self._lock:
            self._runs += runs
            self._count += height * width
            if self._count >= self._layer.size:
                starts, ends = zip(*sorted(self._runs), strict=True)
                if (*starts, self._layer.size) != (0, *ends):
                    self._refuse("overlaps another: give each its `corner`")
            return self._count == self._layer.size

    def _divides_blocks(self, corner: tuple[int, int], shape: tuple[int, ...]) -> bool:
        divides = False
        axes = zip(corner, shape, self._block, self._layer.shape, strict=True)
        for start, length, block, edge in axes:
            if start % block and start % block + length > block:
                self._refuse(f"at {corner} starts inside one block and ends in another")
            divides |= bool(start % block or (length % block and start + length < edge))
        return divides

    def _require_same_scales(self, piece: ScaledArray, corner: tuple[int, int]) -> None:
        top, left = (start // block for start, block in zip(corner, self._block, strict=True))
        for row, scales in enumerate(piece.scale.view(f"u{piece.scale.itemsize}").tolist(), top):
            for column, bits in enumerate(scales, left):
                if self._shared.setdefault((row, column), bits) != bits:
                    self._refuse(f"at {corner} has another scale than the rest of its block")

    def _refuse(self, fault: str) -> NoReturn:
        raise RuntimeError(f"the producer's piece of {self._layer.name} {fault}")
