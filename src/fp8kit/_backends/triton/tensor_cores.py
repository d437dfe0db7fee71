"""A product on tensor cores: the vendor's wherever it takes the case, and otherwise ours."""

import math

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.protocol import Backend, Operand, Parts
from fp8kit._backends.triton import cards, constants, product_kernels, vendor, weight_only
from fp8kit._backends.triton.launch import launcher
from fp8kit._backends.triton.sides import Side, bias_words, side_of, stored_side
from fp8kit._spec.scheme import is_plain

_PERIOD = 128  # products between promotions, as in DeepSeek-V3


def multiply(
    backend: Backend, a: Parts, b: Parts, bias: Operand | None, result: str
) -> Tensor | None:
    """The product, or None if tensor cores cannot take it. `bias` is a row of floats."""
    if len(b.shape) != 2 or 0 in a.shape + b.shape or not (weights := stored_side(b, True)):
        return None
    card, product = cards.card_of(weights.codes.device), None
    if a.data.element in weight_only.PIECES:
        product = weight_only.multiply(card, a.data, weights, bias, result)
    elif weights.has_whole_steps:
        product = _both_narrow(backend, card, a, b, bias, result)
    elif a.scheme and b.scheme and not is_plain(b.scheme):  # such as NVFP4's short blocks
        inputs = Operand(backend.dequantize(a, "float32", None), "float32", TORCH)
        product = weight_only.multiply(card, inputs, weights, bias, result)
    if product is None or len(a.shape) == 2:
        return product
    return product.resize_(*a.shape[:-1], b.shape[1])


def _both_narrow(
    backend: Backend, card: cards.Card, a: Parts, b: Parts, bias: Operand | None, result: str
) -> Tensor | None:
    if len(a.shape) < 2 or not (left := side_of(backend.plain(a), transposed=False)):
        return None
    right, row = side_of(backend.plain(b), transposed=True), bias.array if bias else None
    assert right is not None
    with torch.cuda.device_of(right.codes):
        found = vendor.in_fp8(card, left, right, row, result)
        if found is None:
            found = vendor.in_bfloat16(backend, card, left, right, row, result)
    return _by_kernel(backend, card, left, right, bias, result) if found is None else found


def _by_kernel(
    backend: Backend, card: cards.Card, a: Side, b: Side, bias: Operand | None, result: str
) -> Tensor:
    in_fp8 = card.multiplies_fp8 and all(constants.hardware_name(x.format) for x in (a, b))
    longest = _PERIOD if in_fp8 else _PERIOD // 2  # the same bytes of shared memory
    step = math.gcd(longest, *(x.block[1] for x in (a, b) if x.splits_k))

    def operand(x: Side) -> Tensor:
        codes = x.along_k(step)
        if in_fp8:
            return codes.view(dtype_for(x.format))
        halves: Tensor = backend.decode(Operand(codes, x.format, TORCH), x.format, "float16", None)
        return halves

    left, right = operand(a), operand(b)
    (rows, depth), columns, (height, width) = left.shape, len(right), card.tile
    product = left.new_empty((rows, columns), dtype=dtype_for(result))
    row, row_type = bias_words(bias)
    kernel = launcher(
        product_kernels.multiply,
        height // 16,
        card.stages,
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        ONE_B_SCALE=len(b.scales) == 1 or b.block[0] % width == 0,
        A_SCALE=a.stored_scale,
        B_SCALE=b.stored_scale,
        BIAS=row_type,
        TARGET=constants.stored(result),
    )
    programs, scales = -(-rows // height) * -(-columns // width), a.kernel_scales + b.kernel_scales
    kernel(programs, left, right, words_of(product), row, *scales, rows, columns, depth)
    return product
