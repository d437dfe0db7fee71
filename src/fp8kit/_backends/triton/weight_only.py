"""Wide activations times narrow weights, on 16-bit tensor cores.

An element times its scale may have more bits than bfloat16, so the scales multiply one of:

- the `"weights"`, where bfloat16 holds every such product;
- the float32 `"sums"` of a stretch of K that has one scale;
- the `"inputs"`, in float32, where many outputs have the same scales. The inputs then enter the
  tensor cores as three bfloat16 pieces.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.torch import dtype_for, words_of
from fp8kit._backends.protocol import Operand
from fp8kit._backends.triton import constants, weight_kernels
from fp8kit._backends.triton.cards import Card
from fp8kit._backends.triton.launch import launcher
from fp8kit._backends.triton.sides import Side, bias_words

Scaled = Literal["weights", "sums", "inputs"]

PIECES = {"bfloat16": 1, "float16": 2, "float32": 3}  # how many bfloat16 terms make up a value
_MOST_ROWS = 256  # with more, a wide copy of the weights should cost less than the vendor gains
_WIDTH = 64  # the outputs of one program, except in long prompts
_STEP = 1024  # the elements of one program in a pass over activations or sums


@dataclass(frozen=True)
class Patch:
    """The largest part of a tile that never crosses the edge of a block."""

    width: int
    depth: int
    is_block: bool


def multiply(card: Card, x: Operand, w: Side, bias: Operand | None, result: str) -> Tensor | None:
    """The product as a matrix, or None if the scales or the card do not allow it."""
    source = str(x.element)
    if w.has_whole_steps and not (w.packed is not None and w.splits_k and w.fits_bfloat16):
        scaled: Scaled = "sums"
    elif w.fits_bfloat16:
        scaled = "weights"
    elif len(w.scales) == 1 or w.block[0] % _WIDTH == 0:
        scaled = "inputs"
    else:
        return None
    if not (card.has_bfloat16 or (source, scaled) == ("float16", "sums")):
        return None
    inputs = words_of(x.array).contiguous().view(-1, w.shape[1])
    if len(inputs) > _MOST_ROWS and card.has_bfloat16 and (whole := _scaled_for_vendor(w)):
        return _by_vendor(card, inputs, source, w, whole, bias, result)
    return _by_kernel(card, inputs, source, w, scaled, bias, result)


def _scaled_for_vendor(w: Side) -> Scaled | None:
    """The vendor sums over all of K at once, and gives every output the same inputs."""
    if not w.splits_k:
        return "sums"
    if w.fits_bfloat16:
        return "weights"
    return "inputs" if len(w.scales) == 1 and not w.has_whole_steps else None


def _by_kernel(
    card: Card,
    inputs: Tensor,
    source: str,
    w: Side,
    scaled: Scaled,
    bias: Operand | None,
    result: str,
) -> Tensor:
    """The weights are read as they are stored, and widened in registers."""
    (columns, depth), rows = w.shape, len(inputs)
    pieces = 3 if scaled == "inputs" else PIECES[source]
    if (source, scaled) == ("float16", "sums"):
        pieces = 1  # float16 holds every bare element
    if rows <= 16:
        height, width, step = 16, _WIDTH, 128
    elif rows <= 64 or pieces > 1:  # several pieces leave no room for a larger tile
        height, width, step = 64, _WIDTH, 64
    else:
        height, width, step = 128, 128, 64
    if scaled == "sums" and w.splits_k:
        step = math.gcd(step, w.block[1])
    tiles = -(-rows // height) * -(-columns // width)
    # Few rows make too few tiles to fill the card, so K is shared out too. The partial sums, which
    # are written and read again, may add a sixteenth to the weights' bytes.
    affordable = w.codes.numel() // columns // (16 * 8 * rows)
    most = min(4 * card.processors // tiles, affordable, depth // (4 * step))
    share = -(-depth // (step * max(most, 1))) * step
    splits = -(-depth // share)

    is_last = splits == 1
    row, row_type = bias_words(bias if is_last else None)
    target = result if is_last else "float32"
    shape = (rows, columns) if is_last else (splits, rows, columns)
    sums = inputs.new_empty(shape, dtype=dtype_for(target))
    codes, types = _reading(card, w)
    kernel = launcher(
        weight_kernels.multiply_wide,
        width // 16,
        card.stages,
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        SOURCE=constants.stored(source),
        PIECES=pieces,
        SCALED=scaled,
        PATCH=_patch(w, width, step) if scaled == "weights" else None,
        BIAS=row_type,
        TARGET=constants.stored(target),
        **types,
    )
    arrays = inputs, *codes, words_of(sums), row, w.tensor_scale, *w.kernel_scales
    kernel(tiles * splits, *arrays, rows, columns, depth, share)
    return sums if is_last else _added(sums, bias, result)


def _by_vendor(
    card: Card,
    inputs: Tensor,
    source: str,
    w: Side,
    scaled: Scaled,
    bias: Operand | None,
    result: str,
) -> Tensor:
    """The vendor multiplies an exact bfloat16 copy of the weights by each piece of the inputs."""
    left = _in_pieces(inputs, source, w if scaled == "inputs" else None)
    right = _in_bfloat16(card, w, with_scales=scaled == "weights")
    is_complete = len(left) == 1 and scaled == "weights" and w.tensor_scale is None
    with torch_internals.autocast_disabled():
        if is_complete and result == "bfloat16" and (bias is None or bias.element == result):
            return functional.linear(left[0], right, bias.array if bias else None)
        sums = torch.mm(left.flatten(0, 1), right.T, out_dtype=torch.float32)
    sums = sums.view(len(left), len(inputs), len(right))
    return _added(sums, bias, result, w.tensor_scale, w if scaled == "sums" else None)


def _in_bfloat16(card: Card, w: Side, with_scales: bool) -> Tensor:
    """The weights or their bare elements, in the codes' order, since the vendor can transpose."""
    (columns, depth), side = w.shape, 64
    strides = (1, columns) if w.codes.stride(0) < w.codes.stride(1) else (depth, 1)
    wide = w.codes.new_empty_strided((columns, depth), strides, dtype=torch.bfloat16)
    codes, types = _reading(card, w)
    patch = _patch(w, side, side) if with_scales else None
    kernel = launcher(weight_kernels.widen_weights, SIDE=side, PATCH=patch, **types)
    programs = -(-columns // side) * -(-depth // side)
    kernel(programs, *codes, words_of(wide), strides, *w.kernel_scales, columns, depth)
    return wide


def _in_pieces(inputs: Tensor, source: str, scaled_by: Side | None) -> Tensor:
    """A stack of bfloat16 matrices that add up to the inputs, times any scales along K."""
    count, size = 3 if scaled_by else PIECES[source], inputs.numel()
    if count == 1:
        return inputs.view(1, *inputs.shape).view(torch.bfloat16)
    pieces = inputs.new_empty((count, *inputs.shape), dtype=torch.bfloat16)
    scales, scale_type = _scales_of(scaled_by)
    types = {"SOURCE": constants.stored(source), "SCALE": scale_type}
    kernel = launcher(weight_kernels.split_inputs, STEP=_STEP, PIECES=count, **types)
    kernel(-(-size // _STEP), inputs, words_of(pieces), *scales, size, inputs.shape[1])
    return pieces


def _added(
    sums: Tensor,
    bias: Operand | None,
    result: str,
    tensor_scale: Tensor | None = None,
    scaled_by: Side | None = None,
) -> Tensor:
    """The total of a stack of float32 matrices, times any scales, plus the bias."""
    product = sums.new_empty(sums.shape[1:], dtype=dtype_for(result))
    (row, row_type), (scales, scale_type) = bias_words(bias), _scales_of(scaled_by)
    types = {"SCALE": scale_type, "BIAS": row_type, "TARGET": constants.stored(result)}
    kernel, size = launcher(weight_kernels.add_splits, STEP=_STEP, **types), product.numel()
    arrays = sums, words_of(product), row, tensor_scale, *scales
    kernel(-(-size // _STEP), *arrays, len(sums), size, product.shape[1])
    return product


def _scales_of(w: Side | None) -> tuple[tuple[Any, Any], constants.Stored | None]:
    return (w.kernel_scales, w.stored_scale) if w else ((None, None), None)


def _reading(card: Card, w: Side) -> tuple[tuple[Tensor, tuple[int, ...]], dict[str, Any]]:
    """The arguments and the constants with which a kernel reads the weights."""
    in_hardware = card.multiplies_fp8 and constants.hardware_name(w.format)
    codes = w.codes.view(dtype_for(w.format) if in_hardware else torch.uint8)
    code = None if in_hardware else constants.stored(w.format)
    types = {"PACKED": w.packed, "CODE": code, "SCALE": w.stored_scale}
    return (codes, (*codes.stride(), *codes.shape)), types


def _patch(w: Side, width: int, depth: int) -> Patch:
    sides = math.gcd(width, w.block[0]), math.gcd(depth, w.block[1])
    return Patch(*sides, is_block=sides == w.block)
