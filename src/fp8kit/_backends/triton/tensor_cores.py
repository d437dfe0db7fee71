"""A product on tensor cores: the vendor's wherever it takes the case, and otherwise ours."""

import math

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.protocol import Backend, Operand, Parts
from fp8kit._backends.triton import cards, constants, product_kernels, vendor
from fp8kit._backends.triton.launch import launcher
from fp8kit._backends.triton.sides import Side, side_of

_PERIOD = 128  # products between promotions, as in DeepSeek-V3
_WIDE = ("float16", "bfloat16", "float32")


def multiply(
    backend: Backend, a: Parts, b: Parts, bias: Operand | None, result: str
) -> Tensor | None:
    """The product, or None if tensor cores cannot take it. `bias` is a row of floats."""
    if len(b.shape) != 2 or 0 in a.shape + b.shape or not (right := side_of(b, transposed=True)):
        return None
    card = cards.card_of(right.codes.device)
    if a.data.element in _WIDE and (card.has_bfloat16 or a.data.element == "float16"):
        product = _wide_by_narrow(card, a.data, right, bias, result)
    elif len(a.shape) > 1 and (left := side_of(a, transposed=False)):
        row = bias.array if bias else None
        with torch.cuda.device_of(right.codes):
            found = vendor.in_fp8(card, left, right, row, result)
            if found is None:
                found = vendor.in_bfloat16(backend, card, left, right, row, result)
        product = _by_kernel(backend, card, left, right, bias, result) if found is None else found
    else:
        return None
    return product if len(a.shape) == 2 else product.resize_(*a.shape[:-1], b.shape[1])


def _bias(bias: Operand | None) -> tuple[Tensor | None, constants.Stored | None]:
    return (words_of(bias.array), constants.stored(bias.element)) if bias else (None, None)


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
    row, row_type = _bias(bias)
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


def _wide_by_narrow(
    card: cards.Card, x: Operand, w: Side, bias: Operand | None, result: str
) -> Tensor:
    """Activations times weights that are read once, as codes, and widened in registers."""
    (columns, depth), width = w.codes.shape, 64
    inputs = words_of(x.array).contiguous()
    rows = inputs.numel() // depth
    height = 16 if rows <= 16 else 64
    step = math.gcd(_PERIOD if rows <= 16 else _PERIOD // 2, w.block[1] if w.splits_k else 0)
    tiles = -(-rows // height) * -(-columns // width)
    # Few rows make too few tiles to fill the card, so K is shared out too. The partial sums, which
    # are written and read again, may add a sixteenth to the weights' bytes.
    most = min(4 * card.processors // tiles, depth // (16 * 8 * rows), depth // (4 * step))
    share = -(-depth // (step * max(most, 1))) * step
    splits = -(-depth // share)

    product = inputs.new_empty((rows, columns), dtype=dtype_for(result))
    (row, row_type), target = _bias(bias), constants.stored(result)
    sums = inputs.new_empty((splits, rows, columns), dtype=torch.float32) if splits > 1 else product
    in_hardware = card.multiplies_fp8 and constants.hardware_name(w.format)
    kernel = launcher(
        product_kernels.multiply_wide,
        4,
        card.stages,
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        SOURCE=constants.stored(x.element),
        CODE=None if in_hardware else constants.stored(w.format),
        SCALE=w.stored_scale,
        BIAS=row_type if splits == 1 else None,
        TARGET=target if splits == 1 else constants.stored("float32"),
    )
    codes = w.along_k(1).view(dtype_for(w.format) if in_hardware else torch.uint8)
    arrays = inputs, codes, words_of(sums), row if splits == 1 else None, *w.kernel_scales
    kernel(tiles * splits, *arrays, rows, columns, depth, share)
    if splits > 1:
        add = launcher(product_kernels.add_splits, STEP=512, BIAS=row_type, TARGET=target)
        add(
            -(-product.numel() // 512),
            sums,
            words_of(product),
            row,
            splits,
            rows * columns,
            columns,
        )
    return product
