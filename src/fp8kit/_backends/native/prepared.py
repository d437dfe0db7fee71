"""A product of torch tensors that is one call of the core, with no NumPy views to make."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8kit._backends.libraries.torch import TORCH, dtype_for
from fp8kit._backends.native import _core, methods, runtime
from fp8kit._backends.native.calls import HUGE_PAGES_FROM
from fp8kit._backends.native.methods import Factor
from fp8kit._backends.protocol import Array, Memory, Operand, Parts, Prepared
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape

_ONE = np.ones((1, 1), np.float32)


class _Plan(NamedTuple):
    """How to multiply left factors of one kind. They and the result are seen as matrices."""

    settings: bytes
    layout: tuple[int, Shape, Shape]  # the item size, shape and strides of the factor
    block: Shape
    result_shape: Shape
    result_layout: tuple[int, Shape, Shape]


class PreparedProduct:
    """`Backend.prepare` on the CPU. What the first choice of method cannot do goes to `general`."""

    def __init__(self, b: Parts, general: Prepared) -> None:
        self._b, self._general = b, general  # b owns the memory below
        data, scales = _transposed(b.data.array), _ONE if b.scale is None else _transposed(b.scale)
        self._factor = Factor.of(_element(b, -2), b.scheme, b.shape[::-1], data[3], b.block[0])
        self._side = data, scales, _memory(b.tensor_scale), b.block[::-1]
        self._latest: tuple[Any, _Plan | None] = None, None

    def __call__(self, a: Parts, bias: Operand | None, result: str) -> Array:
        (x, element, _), scale, scheme, tensor_scale = a
        key, (known, plan) = (x.shape, x.stride(), element, scheme, runtime.isa), self._latest
        if key != known:
            self._latest = key, (plan := self._plan(a))
        if plan is None:
            return self._general(a, bias, result)
        sums = x.new_empty(plan.result_shape, dtype=torch.float32)
        target = sums.data_ptr(), *plan.result_layout
        if 4 * sums.numel() >= HUGE_PAGES_FROM:
            _core.prefer_huge_pages(target)
        scales = _ONE if scale is None else TORCH.memory(scale)
        side = (x.data_ptr(), *plan.layout), scales, _memory(tensor_scale), plan.block
        if _core.multiply(runtime.isa, runtime.threads, plan.settings, side, self._side, target):
            return self._general(a, bias, result)
        if bias is not None:
            sums += bias.array
        return sums if result == "float32" else sums.to(dtype_for(result))

    def _plan(self, a: Parts) -> _Plan | None:
        x, (*leading, depth), columns = a.data.array, a.shape, self._factor.lines
        rows = math.prod(leading)
        if len(leading) == 1:
            stored, strides = tuple(x.shape), x.stride()
        elif a.scheme is None and x.is_contiguous():
            stored, strides = (rows, depth), (depth, 1)
        else:
            return None
        if not rows * depth * columns:
            return None
        block = a.block if a.scheme else stored
        factor = Factor.of(_element(a, -1), a.scheme, (rows, depth), strides, block[1])
        calls = methods.choose(factor, self._factor)
        if not calls or calls[0].swaps or calls[0].packs:
            return None
        layout, result = (x.element_size(), stored, strides), (4, (rows, columns), (columns, 1))
        return _Plan(calls[0].settings, layout, block, (*leading, columns), result)


def _element(x: Parts, k_axis: int) -> Element | None:
    """None if x is packed across K."""
    is_across = x.scheme and x.scheme.packed and geometry.packed_axis(x.scheme) != k_axis
    return None if is_across else x.data.element


def _transposed(matrix: Array) -> tuple[int, int, Shape, Shape]:
    return matrix.data_ptr(), matrix.element_size(), matrix.shape[::-1], matrix.stride()[::-1]


def _memory(array: Array | None) -> Memory | None:
    return None if array is None else TORCH.memory(array)
