"""Quantizes a layer's input, weight or gradient for the two products that it enters."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.protocol import NO_RANDOM, Backend, BothWays, Delay, Operand, Parts, Random
from fp8kit._ops.arguments import storage_of
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import Element
from fp8kit._spec.recipe import recipe_from_key
from fp8kit._spec.scheme import Scheme, Shape, is_plain, plain_scheme, scale_type, unpacked_scheme

INPUT, WEIGHT, GRADIENT = range(3)
Pair = tuple[Tensor, Tensor] | None  # data and scales, if they are wanted
Ways = tuple[Parts | None, Parts | None]  # room by rows, and by columns


class Quantizer(NamedTuple):
    """How one role of a recipe is quantized, worked out once.

    Attributes:
        by_rows: The scheme for a product that sums over the matrix's last axis.
        by_columns: The same with its block transposed, for one that sums over the first.
        chosen: The recipe's scheme, by which the values are found. They are held in its plain form.
    """

    by_rows: Scheme
    by_columns: Scheme
    chosen: Scheme
    cast: Cast
    storage: Element
    dtypes: tuple[torch.dtype, torch.dtype]  # of the data and of the scales

    def parts(self, data: Tensor, scale: Tensor, by_columns: bool) -> Parts:
        scheme = self.by_columns if by_columns else self.by_rows
        return Parts(Operand(data, scheme.format, TORCH), scale, scheme)

    def allocate(self, x: Tensor, by_rows: bool, by_columns: bool) -> tuple[Pair, Pair]:
        """Data and scales each way, laid out as the products of x's device read them.

        Where one copy serves both ways, it is given by rows alone.
        """
        shape, (data, scale), rows, columns = x.shape, self.dtypes, None, None
        along_k = backend_for(Operand(x, "", TORCH)).wants_k_contiguous
        if by_rows:
            grid = geometry.scale_shape(self.by_rows, shape)
            scales = self._gpu_scales(x, grid) if along_k else x.new_empty(grid, dtype=scale)
            rows = x.new_empty(shape, dtype=data), scales
        if by_columns and (along_k or not by_rows or self.by_rows != self.by_columns):
            grid = geometry.scale_shape(self.by_columns, shape)
            if along_k:
                columns = x.new_empty(shape[::-1], dtype=data).T, self._gpu_scales(x, grid[::-1]).T
            else:
                columns = x.new_empty(shape, dtype=data), x.new_empty(grid, dtype=scale)
        return rows, columns

    def _gpu_scales(self, x: Tensor, grid: Shape) -> Tensor:
        """Scales of shape (outer, K). cuBLAS reads those of 1 by 128 and of 128 by 128 in place."""
        (outer, depth), block = grid, self.by_rows.block
        if block == (1, 128):
            return x.new_empty((depth, outer), dtype=self.dtypes[1]).T
        if block == (128, 128):
            return x.new_empty((outer, (depth + 3) // 4 * 4), dtype=self.dtypes[1])[:, :depth]
        return x.new_empty(grid, dtype=self.dtypes[1])

    def fill(self, x: Operand, seed: Tensor | None, ways: Ways, delay: Delay | None) -> None:
        """Quantize a matrix into room from `allocate`."""
        backend, target = backend_for(x), BothWays(self.by_rows, *ways, delay)
        random = NO_RANDOM if seed is None else Random(TORCH.held_seed(seed, x.array))
        if self.chosen is self.by_rows and backend.quantize_both(x, self.cast, random, target):
            return
        scale = target.delay and self._delayed_scale(backend, x.array, target.delay)
        for way, axes in (target.rows, (0, 1)), (target.columns, (1, 0)):
            if way is not None:
                scheme = geometry.permuted(self.chosen, axes)
                made = backend.plain(
                    backend.quantize(x, scheme, self.cast, random, self.storage, scale)
                )
                for room, array in zip(way.arrays, made.arrays, strict=True):
                    words_of(room).copy_(words_of(array))

    def _delayed_scale(self, backend: Backend, x: Tensor, delay: Delay) -> Tensor:
        """Inf or NaN in x must give a NaN scale, since the format may have neither."""
        amax = delay.amax.copy_(amax_of(x))
        basis = Operand((delay.peak.where(delay.peak > 0, amax) + amax * 0)[None], "float32", TORCH)
        scale: Tensor = backend.quantize(
            basis, self.by_rows, self.cast, NO_RANDOM, self.storage, None
        ).scale
        return scale


class Unquantized:
    """The `Quantizer` for None in a recipe. It copies, since an op cannot return its input."""

    def parts(self, data: Tensor, scale: Tensor, by_columns: bool) -> Parts:
        return Parts(adopt(data))

    def allocate(self, x: Tensor, by_rows: bool, by_columns: bool) -> tuple[Pair, Pair]:
        room = (x.new_empty(x.shape), x.new_empty(0, 0)) if by_rows or by_columns else None
        return (room, None) if by_rows else (None, room)

    def fill(self, x: Operand, seed: Tensor | None, ways: Ways, delay: Delay | None) -> None:
        for way in filter(None, ways):
            way.data.array.copy_(x.array.detach())
        if delay:
            delay.amax.zero_()


def amax_of(x: Tensor) -> Tensor:
    """The largest magnitude as a float32 number, which is 0 if x is empty."""
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    # torch has no arithmetic on FP8, and a frozen weight may be that.
    low, high = (x.detach().float() if x.element_size() == 1 else x.detach()).aminmax()
    return torch.maximum(-low, high).float()


@functools.lru_cache(maxsize=256)
def quantizers(recipe: str) -> tuple[Quantizer | Unquantized, ...]:
    """Those of the input, the weight and the gradient, for a recipe's key."""
    known = recipe_from_key(recipe)
    return tuple(
        Quantizer(
            held := scheme if is_plain(scheme) else plain_scheme(scheme),
            geometry.permuted(held, (1, 0)),
            # The same object if they are equal, since `fill` has no time to compare their fields.
            held if held == unpacked_scheme(scheme) else unpacked_scheme(scheme),
            make_cast(scheme.format, rounding, "propagate"),
            storage := storage_of(scheme.format, TORCH),
            (dtype_for(storage), dtype_for(scale_type(held).element)),
        )
        if scheme
        else Unquantized()
        for scheme, rounding in zip(known._schemes, known._roundings, strict=True)
    )
