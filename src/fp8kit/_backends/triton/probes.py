"""Small trials that compare a compiled kernel's codes with the CPU's. Compilers have erred there.

A kernel is compiled for the kinds of its arguments: which numbers are 1, and which numbers and
addresses are multiples of 16. So a probe keeps each 1, and makes all else a multiple of 16.
Each takes a function that runs one program of the kernel, and the arguments of the real call.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import NO_RANDOM, Operand, Parts
from fp8kit._backends.triton.tiles import Tile
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme

Run = Callable[..., None]


class OneWay(NamedTuple):
    """For `kernels.narrow`. `scheme` is None for a cast."""

    element: Element
    cast: Cast
    scheme: Scheme | None
    tile: Tile
    chooses_scales: bool

    def __call__(self, run: Run, source: Tensor, _: Tensor, scales: Any, *others: Any) -> bool:
        *random, (rows, columns, *sizes) = others
        tile, scale_columns = self.tile, sizes[3]
        height = 1 if rows == 1 else tile.down * tile.rows
        width = 1 if columns == 1 else tile.across * tile.columns
        rows, columns = (n if n == 1 else n + -n % 16 for n in (height, width))
        whole = _values(rows, columns, self.element)
        x = whole._replace(array=whole.array[:height, :width])
        if self.scheme is None:
            wanted = NATIVE.encode(x, self.cast, NO_RANDOM, "uint8", None)
        else:
            block = (tile.rows, tile.columns) if self.chooses_scales else (-1, -1)
            parts = _quantized(x, dataclasses.replace(self.scheme, block=block), self.cast)
            wanted, scales = (
                parts.data.array,
                scales.new_zeros(tile.down * scale_columns + tile.across),
            )
            if not self.chooses_scales:
                scales.fill_(words_of(parts.scale).item())
        codes = source.new_zeros((rows, columns), dtype=torch.uint8)
        given = words_of(whole.array).view(source.dtype).to(source.device)
        run(given, codes, scales, *random, (rows, columns, *sizes))
        return torch.equal(codes[:height, :width].cpu(), wanted)


class TwoWays(NamedTuple):
    """For `training_kernels.quantize_both`, whose tiles have this `side`."""

    element: Element
    cast: Cast
    scheme: Scheme
    span: str
    side: int

    def __call__(self, run: Run, source: Tensor, *others: Any) -> bool:
        ways, (maxima, peak, amax, seed, *sizes) = (others[:3], others[3:6]), others[6:]
        # If both strides of some scales are 1, the kernel serves only matrices that are as thin.
        is_thin = any(strides == (1, 1) for _, _, strides in ways)
        rows, columns = (min(n, self.side) if is_thin or n == 1 else self.side for n in sizes)
        x = _values(rows, columns, self.element)
        magnitudes = x.array.float().abs()
        largest = words_of(magnitudes.amax()[None]).to(source.device)
        if self.span == "line":
            maxima = words_of(torch.cat([magnitudes.amax(0), magnitudes.amax(1)])).to(source.device)
        elif self.span == "matrix":
            maxima = torch.cat([largest, largest * 0])
        history = (None, None) if peak is None else (largest, amax.new_zeros(1))
        first, second = (self._room(rows, columns, *way) for way in ways)
        given = words_of(x.array).to(source.device)
        run(given, *first, *second, maxima, *history, seed, rows, columns)

        for (codes, scales, _), axes in (first, (0, 1)), (second, (1, 0)):
            if codes is not None:
                wanted = _quantized(x, geometry.permuted(self.scheme, axes), self.cast)
                found = codes.view(wanted.data.array.permute(axes).shape).permute(axes)
                down, across = wanted.scale.shape
                scales = scales[:down, :across] if scales.dim() == 2 else scales[: down * across]
                same_scales = torch.equal(scales.cpu().flatten(), words_of(wanted.scale).flatten())
                if not (same_scales and torch.equal(found.cpu(), wanted.data.array)):
                    return False
        return True

    def _room(self, rows: int, columns: int, codes: Any, scales: Any, strides: Any) -> Any:
        """Codes, scales and their strides, of the same kinds as those of one way of the call."""
        if codes is None:
            return None, None, None
        codes, side = codes.new_zeros(rows * columns), self.side
        if strides is None:
            return codes, scales.new_zeros(side), None
        first = 1 if strides[0] == 1 else side
        strides = first, 1 if strides[1] == 1 else first * side
        return codes, scales.new_empty_strided((side, side), strides), strides


def _values(rows: int, columns: int, element: Element) -> Operand:
    """Values on the CPU that take many codes, and that the hardware's conversion gets."""
    generator, shape = np.random.default_rng(0), (rows, columns)
    drawn = generator.uniform(-1, 1, shape) * 2 ** generator.uniform(0, 8.8, shape)
    drawn[:, 1::8] *= 2.0**-18  # among the subnormals
    if not (element in FLOATS or (isinstance(element, Format) and element._sign_code)):
        drawn = abs(drawn)
    x = Operand(torch.from_numpy(drawn), "float64", TORCH)
    if isinstance(element, Format):
        cast = make_cast(element, "nearest_even", "saturate")
        return Operand(NATIVE.encode(x, cast, NO_RANDOM, "uint8", None), element, TORCH)
    return Operand(x.array.to(dtype_for(element)), element, TORCH)


def _quantized(x: Operand, scheme: Scheme, cast: Cast) -> Parts:
    return NATIVE.quantize(x, scheme, cast, NO_RANDOM, "uint8", None)
