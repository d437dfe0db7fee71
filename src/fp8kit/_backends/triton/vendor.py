"""Products by the vendor's library, whose tuning outlives ours. Each returns None if it cannot."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.torch import dtype_for
from fp8kit._backends.protocol import Backend
from fp8kit._backends.triton import product_kernels
from fp8kit._backends.triton.cards import Card
from fp8kit._backends.triton.launch import launcher
from fp8kit._backends.triton.sides import ALIGNMENT, Side

_BLOCK = 128  # DeepSeek's
_MX_BLOCK = 32


class _Call(NamedTuple):
    """The scaling recipes of the two operands, and the multiple that K is padded to."""

    recipes: tuple[ScalingType, ScalingType]
    multiple: int = _BLOCK


def in_fp8(card: Card, a: Side, b: Side, bias: Tensor | None, result: str) -> Tensor | None:
    """`torch.nn.functional.scaled_mm`."""
    if (call := _choose(card, a, b, result)) is None:
        return None
    left, right = (x.along_k(call.multiple).view(dtype_for(x.format)) for x in (a, b))
    first, second = _scales(a, call.recipes[0]), _scales(b, call.recipes[1])
    swizzle = None
    if call.recipes[0] == ScalingType.RowWise:
        second = second.view(1, -1)
    elif call.recipes[0] == ScalingType.BlockWise1x32:
        swizzle = SwizzleType.SWIZZLE_32_4_4
    dtype = dtype_for(result)
    fused = None if bias is None or result == "float32" else _aligned(bias.to(dtype))
    scaling = first, call.recipes[0], second, call.recipes[1], swizzle, swizzle
    product = functional.scaled_mm(left, right.T, *scaling, bias=fused, output_dtype=dtype)
    return product if bias is None or fused is not None else product.add_(bias)


def in_bfloat16(
    backend: Backend, card: Card, a: Side, b: Side, bias: Tensor | None, result: str
) -> Tensor | None:
    """Under scales that are powers of two, the values are exact in bfloat16.

    That beats FP8 tensor cores where their sums would be scaled every few products, as in MX.
    """
    if not (card.has_bfloat16 and a.scale_type.powers_of_two and b.scale_type.powers_of_two):
        return None
    if card.multiplies_fp8 and not any(x.splits_k and x.block[1] < _BLOCK for x in (a, b)):
        return None
    left, right = (backend.dequantize(x.parts, "bfloat16", None) for x in (a, b))
    with torch_internals.autocast_disabled():
        if result == "bfloat16":
            return functional.linear(left, right, None if bias is None else bias.bfloat16())
        sums = torch.mm(left, right.T, out_dtype=torch.float32)
    return (sums if bias is None else sums.add_(bias)).to(dtype_for(result))


def _aligned(bias: Tensor) -> Tensor:
    """The library loads a bias in vectors, but a view of a flat parameter may start anywhere."""
    return bias.clone() if bias.data_ptr() % ALIGNMENT else bias


def _choose(card: Card, a: Side, b: Side, result: str) -> _Call | None:
    names, known = {x.format._canonical_name for x in (a, b)}, card.library_formats
    if not (names <= set(known) and known[0] in names):  # two e5m2 operands are refused
        return None
    if len(b.codes) % 16 or result == "float64":
        return None
    if a.scales.numel() == b.scales.numel() == 1:
        return _Call((ScalingType.TensorWise,) * 2, ALIGNMENT)
    if len(names) > 1:
        return None
    if not (a.splits_k or b.splits_k):
        by_rows = all(len(x.scales) in (1, len(x.codes)) for x in (a, b))
        too_few = card.has_fp8 and len(a.codes) <= 256  # cuBLAS is reported to refuse some of these
        if by_rows and not too_few and (result == "bfloat16" or card.library_blocks):
            return _Call((ScalingType.RowWise,) * 2, ALIGNMENT)
        return None
    if card.library_mx and all(
        x.block == (1, _MX_BLOCK) and x.scale_type.powers_of_two for x in (a, b)
    ):
        return _Call((ScalingType.BlockWise1x32,) * 2)
    first, second = _block_recipe(a), _block_recipe(b)
    if not card.library_blocks or first is None or second is None:
        return None
    return _Call((first, second)) if ScalingType.BlockWise1x128 in (first, second) else None


def _block_recipe(x: Side) -> ScalingType | None:
    # cuBLAS documents multiples of 4, but Transformer Engine found that it needs 8.
    if x.block == (1, _BLOCK) and len(x.codes) % 8 == 0:
        return ScalingType.BlockWise1x128
    if x.block == (_BLOCK, _BLOCK) and len(x.codes) % _BLOCK == 0:
        return ScalingType.BlockWise128x128
    return None


def _scales(x: Side, recipe: ScalingType) -> Tensor:
    """The scales in the shape and strides that cuBLAS reads. Training's are made that way."""
    outer, depth = x.scales.shape
    if recipe == ScalingType.BlockWise1x32:
        return _swizzled(x)
    if recipe == ScalingType.TensorWise:
        return _as_floats(x, (1, 1), (1, 1)).view(())
    if recipe == ScalingType.RowWise:
        return _as_floats(x, (len(x.codes), 1), (1, 1))
    if recipe == ScalingType.BlockWise1x128:
        return _as_floats(x, (outer, depth), (1, outer))
    padded = depth + -depth % 4
    return _as_floats(x, (outer, padded), (padded, 1)).T


def _as_floats(x: Side, shape: tuple[int, int], strides: tuple[int, int]) -> Tensor:
    """Aligned float32 scales in this dense layout. What lies past their own K is never read."""
    scales, size = x.scales, shape[0] * shape[1]
    found = zip(scales.shape, scales.stride(), strides, strict=True)
    if (
        scales.dtype == torch.float32
        and len(scales) == shape[0]
        and all(length == 1 or stride == wanted for length, stride, wanted in found)
        and scales.data_ptr() % ALIGNMENT == 0
        and scales.untyped_storage().nbytes() >= 4 * (scales.storage_offset() + size)
    ):
        return scales.as_strided(shape, strides)
    arranged = scales.new_empty_strided(shape, strides, dtype=torch.float32)
    words, (across, along, *_) = x.kernel_scales
    arrange = launcher(product_kernels.arrange_scales, SCALE=x.stored_scale, STEP=1024)
    arrange(-(-size // 1024), words, arranged, shape, scales.shape[1], (across, along), strides)
    return arranged


def _swizzled(x: Side) -> Tensor:
    (outer, depth), (words, (across, along, *_)) = x.scales.shape, x.kernel_scales
    programs = -(-outer // 128) * -(-depth // 4)
    swizzled = words.new_empty(programs * 512)
    launcher(product_kernels.swizzle, ROWS=128)(
        programs, words, swizzled, outer, depth, (across, along)
    )
    return swizzled.view(torch.float8_e8m0fnu)
