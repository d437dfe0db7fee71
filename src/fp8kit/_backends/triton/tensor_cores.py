"""A product of two matrices on tensor cores, by `torch._scaled_mm` or by our own kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.protocol import Backend, Operand, Parts
from fp8kit._backends.triton import cards, constants, product_kernels
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scale_type

_PERIOD = 128  # products between promotions, as in DeepSeek-V3
_LEAST_STEP = 32
_ALIGNMENT = 16  # bytes


class _Side(NamedTuple):
    """One operand as a matrix with K along its rows, and float32 scales."""

    codes: Tensor
    format: Format
    scales: Tensor
    block: tuple[int, int]

    @property
    def splits_k(self) -> bool:
        return self.scales.shape[1] > 1


def multiply(
    backend: Backend, a: Parts, b: Parts, bias: Tensor | None, result: str
) -> Tensor | None:
    """The product, or None if tensor cores cannot take it. `bias` is float32, with one axis."""
    if len(a.shape) < 2 or len(b.shape) != 2 or 0 in a.shape + b.shape:
        return None
    left, right = _side(backend, a, transposed=False), _side(backend, b, transposed=True)
    if left is None or right is None:
        return None
    with torch.cuda.device_of(left.codes):
        card = cards.card_of(left.codes.device)
        if _library_takes(card, left, right, bias, result):
            product = _by_library(left, right, bias, result)
        else:
            product = _by_kernel(backend, card, left, right, bias, result)
    return product.resize_(*a.shape[:-1], b.shape[1])


def _side(backend: Backend, x: Parts, transposed: bool) -> _Side | None:
    format, (*outer, depth), (*heights, length) = x.data.element, x.shape, x.block
    # Every value must be exact in float16, which tensor cores without FP8 multiply.
    if not isinstance(format, Format) or not format.zero:
        return None
    if format.max > 65504 or format.smallest_subnormal < 2.0**-24:
        return None
    codes = words_of(x.data.array).reshape(-1, depth)
    if x.scheme is None:
        scales = codes.new_ones((1, 1), dtype=torch.float32)
    elif isinstance(element := scale_type(x.scheme).element, Format):
        scales = backend.decode(Operand(x.scale, element, TORCH), element, "float32", None)
    else:
        scales = x.scale.float()
    scales = scales.reshape(-1, scales.shape[-1])
    if len(outer) > 1 and len(scales) not in (1, len(codes)):
        return None
    block = len(codes) if len(scales) == 1 else heights[-1], length
    side = (
        _Side(codes.T, format, scales.T, block[::-1])
        if transposed
        else _Side(codes, format, scales, block)
    )
    return None if side.splits_k and side.block[1] % _LEAST_STEP else side


def _along_k(codes: Tensor, multiple: int) -> Tensor:
    """The codes in contiguous, aligned, padded rows, since FP8 tensor cores cannot transpose."""
    rows, depth = codes.shape
    padded = depth + -depth % multiple
    if codes.stride() == (padded, 1) and padded == depth and codes.data_ptr() % _ALIGNMENT == 0:
        return codes
    copy, side = codes.new_empty((rows, padded)), 128
    programs = -(-rows // side) * -(-padded // side)
    product_kernels.gather[(programs,)](
        codes, copy, rows, depth, padded, *codes.stride(), SIDE=side, num_warps=8
    )
    return copy


def _library_takes(card: cards.Card, a: _Side, b: _Side, bias: Tensor | None, result: str) -> bool:
    names = a.format._canonical_name, b.format._canonical_name
    if not set(names) <= set(card.library_formats) or a.splits_k or b.splits_k:
        return False
    narrow_exponent = card.library_formats[0]
    if len(b.codes) % 16 or narrow_exponent not in names or result == "float64":
        return False
    if a.scales.numel() == b.scales.numel() == 1:
        return bias is None or result != "float32"
    by_rows = all(len(x.scales) in (1, len(x.codes)) for x in (a, b))
    if card.has_fp8 and len(a.codes) <= 256:  # cuBLAS is reported to refuse some of these
        return False
    return by_rows and result == "bfloat16" and set(names) == {narrow_exponent}


def _by_library(a: _Side, b: _Side, bias: Tensor | None, result: str) -> Tensor:
    left, right = (_along_k(x.codes, _ALIGNMENT).view(dtype_for(x.format)) for x in (a, b))
    # Copies, which are aligned and have the strides that torch asks for.
    if a.scales.numel() == b.scales.numel() == 1:
        scales = [x.scales.reshape(()).clone() for x in (a, b)]
    else:
        first, second = (x.scales.new_empty(len(x.codes)).copy_(x.scales[:, 0]) for x in (a, b))
        scales = [first.view(-1, 1), second.view(1, -1)]
    dtype = dtype_for(result)
    addend = None if bias is None else bias.to(dtype)
    return torch_internals.scaled_mm(left, right.T, *scales, bias=addend, dtype=dtype)


def _by_kernel(
    backend: Backend, card: cards.Card, a: _Side, b: _Side, bias: Tensor | None, result: str
) -> Tensor:
    in_fp8 = card.has_fp8 and {x.format._canonical_name for x in (a, b)} <= set(
        card.library_formats
    )
    longest = _PERIOD if in_fp8 else _PERIOD // 2  # the same bytes of shared memory
    step = math.gcd(longest, *(x.block[1] for x in (a, b) if x.splits_k))

    def operand(x: _Side) -> Tensor:
        codes = _along_k(x.codes, step)
        if in_fp8:
            return codes.view(dtype_for(x.format))
        halves: Tensor = backend.decode(Operand(codes, x.format, TORCH), x.format, "float16", None)
        return halves

    left, right = operand(a), operand(b)
    (rows, depth), columns = left.shape, len(right)
    product = left.new_empty((rows, columns), dtype=dtype_for(result))
    height, width = card.tile
    product_kernels.multiply[(-(-rows // height) * -(-columns // width),)](
        left,
        right,
        words_of(product),
        bias,
        *(x.scales.T.contiguous() for x in (a, b)),
        rows,
        columns,
        depth,
        *((len(x.scales), x.block[0], -(-x.block[1] // step)) for x in (a, b)),
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        ONE_B_SCALE=len(b.scales) == 1 or b.block[0] % width == 0,
        TARGET=constants.stored(result),
        num_warps=height // 16,
        num_stages=card.stages,
    )
    return product
