"""Lays out and fills the quantized copies of a matrix, for the two products that it enters."""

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
from fp8kit._spec.recipe import ROLES, recipe_from_key
from fp8kit._spec.scheme import Scheme, Shape, is_plain, plain_scheme, scale_type, unpacked_scheme
from fp8kit.torch._training.delayed import amax_of, scale_basis


class Codes(NamedTuple):
    """A quantized matrix. An operand that the recipe leaves wide has empty scales."""

    data: Tensor
    scale: Tensor


class Copies(NamedTuple):
    """A matrix quantized for a product that sums along its rows, and for one along its columns.

    A copy that is not wanted is None. So is the second, where the first serves both products.
    """

    rows: Codes | None
    columns: Codes | None


class Quantizer(NamedTuple):
    """How one role of a recipe is quantized, worked out once.

    Attributes:
        by_rows: The scheme for a product that sums over the matrix's last axis.
        by_columns: The same with its block transposed, for one that sums over the first.
        chosen: The recipe's scheme, which decides the values. The other two are its `plain_scheme`.
    """

    by_rows: Scheme
    by_columns: Scheme
    chosen: Scheme
    cast: Cast
    storage: Element
    data_dtype: torch.dtype
    scale_dtype: torch.dtype

    def parts(self, data: Tensor, scale: Tensor, by_columns: bool) -> Parts:
        scheme = self.by_columns if by_columns else self.by_rows
        return Parts(Operand(data, scheme.format, TORCH), scale, scheme)

    def allocate(self, x: Tensor, by_rows: bool, by_columns: bool) -> Copies:
        """Uninitialised copies, laid out as the products of x's device read them."""
        shape, data, scale, rows, columns = x.shape, self.data_dtype, self.scale_dtype, None, None
        along_k = backend_for(Operand(x, "", TORCH)).wants_k_contiguous
        if by_rows:
            grid = geometry.scale_shape(self.by_rows, shape)
            scales = self._gpu_scales(x, grid) if along_k else x.new_empty(grid, dtype=scale)
            rows = Codes(x.new_empty(shape, dtype=data), scales)
        if by_columns and (along_k or not by_rows or self.by_rows != self.by_columns):
            grid = geometry.scale_shape(self.by_columns, shape)
            if along_k:
                scales = self._gpu_scales(x, grid[::-1]).T
                columns = Codes(x.new_empty(shape[::-1], dtype=data).T, scales)
            else:
                columns = Codes(x.new_empty(shape, dtype=data), x.new_empty(grid, dtype=scale))
        return Copies(rows, columns)

    def _gpu_scales(self, x: Tensor, grid: Shape) -> Tensor:
        """Scales of shape (outer, K). cuBLAS reads those of 1 by 128 and of 128 by 128 in place."""
        (outer, depth), block = grid, self.by_rows.block
        if block == (1, 128):
            return x.new_empty((depth, outer), dtype=self.scale_dtype).T
        if block == (128, 128):
            return x.new_empty((outer, (depth + 3) // 4 * 4), dtype=self.scale_dtype)[:, :depth]
        return x.new_empty(grid, dtype=self.scale_dtype)

    def fill(
        self,
        x: Operand,
        seed: Tensor | None,
        copies: Copies,
        delay: Delay | None = None,
        amax: Tensor | None = None,
    ) -> None:
        """Quantize a matrix into the copies from `allocate`. A tensor scale covers any `amax`."""
        rows = copies.rows and self.parts(*copies.rows, False)
        columns = copies.columns and self.parts(*copies.columns, True)
        backend, target = backend_for(x), BothWays(self.by_rows, rows, columns, delay)
        random = NO_RANDOM if seed is None else Random(TORCH.held_seed(seed, x.array))
        if self.chosen is self.by_rows and backend.quantize_both(x, self.cast, random, target):
            return
        scale = delay and self._delayed_scale(backend, x.array, delay)
        whole = None if amax is None else self._scales_for(backend, amax).tensor_scale
        for copy, axes in (rows, (0, 1)), (columns, (1, 0)):
            if copy is not None:
                scheme = geometry.permuted(self.chosen, axes)
                made = backend.quantize(x, scheme, self.cast, random, self.storage, scale, whole)
                for out, array in zip(copy.arrays, backend.plain(made).arrays, strict=True):
                    words_of(out).copy_(words_of(array))

    def _delayed_scale(self, backend: Backend, x: Tensor, delay: Delay) -> Tensor:
        """Follow a `Delay` where the back end has no kernel that does."""
        basis = scale_basis(delay.peak, delay.amax.copy_(amax_of(x)), training=True)
        scale: Tensor = self._scales_for(backend, basis).scale
        return scale

    def _scales_for(self, backend: Backend, amax: Tensor) -> Parts:
        """A matrix of this one element, quantized."""
        matrix = Operand(amax.reshape(1, 1), "float32", TORCH)
        return backend.quantize(matrix, self.chosen, self.cast, NO_RANDOM, self.storage, None)


class Unquantized:
    """The `Quantizer` for None in a recipe. It copies, since an op cannot return its input."""

    def parts(self, data: Tensor, scale: Tensor, by_columns: bool) -> Parts:
        return Parts(adopt(data))

    def allocate(self, x: Tensor, by_rows: bool, by_columns: bool) -> Copies:
        copy = Codes(x.new_empty(x.shape), x.new_empty(0, 0)) if by_rows or by_columns else None
        return Copies(copy, None) if by_rows else Copies(None, copy)

    def fill(
        self,
        x: Operand,
        seed: Tensor | None,
        copies: Copies,
        delay: Delay | None = None,
        amax: Tensor | None = None,
    ) -> None:
        for copy in filter(None, copies):
            copy.data.copy_(x.array.detach())
        if delay:
            delay.amax.zero_()


@functools.lru_cache(maxsize=256)
def quantizers(recipe: str) -> dict[str, Quantizer | Unquantized]:
    """Each role's quantizer, for a recipe's key."""
    known = recipe_from_key(recipe)
    return {
        role: Quantizer(
            plain := scheme if is_plain(scheme) else plain_scheme(scheme),
            geometry.permuted(plain, (1, 0)),
            # The same object if they are equal, so that `fill` need not compare their fields.
            plain if plain == unpacked_scheme(scheme) else unpacked_scheme(scheme),
            make_cast(scheme.format, rounding, "propagate"),
            storage := storage_of(scheme.format, TORCH),
            dtype_for(storage),
            dtype_for(scale_type(plain).element),
        )
        if scheme
        else Unquantized()
        for role, scheme, rounding in zip(ROLES, known._schemes, known._roundings, strict=True)
    }
