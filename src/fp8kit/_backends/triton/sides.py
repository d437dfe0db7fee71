"""A product's narrow operand as tensor cores want it: a matrix with K along its rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, words_of
from fp8kit._backends.protocol import Operand, Parts
from fp8kit._backends.triton import constants, product_kernels
from fp8kit._backends.triton.launch import launcher
from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.scale_types import SCALE_TYPES, ScaleType
from fp8kit._spec.scheme import Scheme, scale_type

LEAST_STEP = 32  # the fewest products along K that tensor cores sum at a time
ALIGNMENT = 16  # bytes


class Side(NamedTuple):
    """Codes and scales, both (outer, K) and in any layout. A block may be longer than its axis."""

    codes: Tensor
    format: Format
    scales: Tensor
    scale_type: ScaleType
    block: tuple[int, int]
    # Only `weight_only` takes a side that has either of these.
    packed: int | None = None  # the axis along which two codes share a byte
    tensor_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """That of the elements."""
        outer, depth = self.codes.shape
        return outer * (2 if self.packed == 0 else 1), depth * (2 if self.packed == 1 else 1)

    @property
    def has_whole_steps(self) -> bool:
        """Whether the scales change along K only between the sums that tensor cores make."""
        return not self.splits_k or self.block[1] % LEAST_STEP == 0

    @property
    def fits_bfloat16(self) -> bool:
        """Whether an element times its block's scale has at most bfloat16's 8 significant bits."""
        scale = self.scale_type.element
        if not isinstance(scale, Format):
            return False
        scale_bits = 0 if self.scale_type.powers_of_two else scale.mantissa_bits + 1
        return self.format.mantissa_bits + 1 + scale_bits <= 8

    @property
    def splits_k(self) -> bool:
        return self.scales.shape[1] > 1

    @property
    def parts(self) -> Parts:
        scheme = Scheme(self.format, self.block, scale_format=self.scale_type.name)
        return Parts(Operand(self.codes, self.format, TORCH), self.scales, scheme)

    def along_k(self, multiple: int) -> Tensor:
        """The codes in contiguous, aligned rows, padded with zeros to a multiple.

        FP8 tensor cores cannot transpose, so any other layout is copied.
        """
        codes, (rows, depth) = self.codes, self.codes.shape
        padded = depth + -depth % multiple
        # A lone row is contiguous with any stride, but cuBLAS takes that stride for its length.
        if codes.stride() == (padded, 1) and padded == depth and codes.data_ptr() % ALIGNMENT == 0:
            return codes
        copy, side = codes.new_empty((rows, padded)), 128
        programs = -(-rows // side) * -(-padded // side)
        gather = launcher(product_kernels.gather, 8, SIDE=side)
        gather(programs, codes, copy, rows, depth, padded, codes.stride())
        return copy

    @property
    def kernel_scales(self) -> tuple[Tensor, tuple[int, int, int, int]]:
        """The scales' words; and their two strides, followed by the block."""
        (outer, depth), (across, along) = self.scales.shape, self.scales.stride()
        # A lone block's size is a token count, which must not reach the kernel's compiler.
        first = (across, self.block[0]) if outer > 1 else (0, 1)
        second = (along, self.block[1]) if depth > 1 else (0, 1)
        return words_of(self.scales), (first[0], second[0], first[1], second[1])

    @property
    def stored_scale(self) -> constants.Stored:
        return constants.stored(self.scale_type.element)


def bias_words(bias: Operand | None) -> tuple[Tensor | None, constants.Stored | None]:
    """A bias and its type, as a kernel takes them."""
    return (words_of(bias.array), constants.stored(bias.element)) if bias else (None, None)


def side_of(x: Parts, transposed: bool) -> Side | None:
    """A plain operand, or None if it is wide or tensor cores cannot sum its bare elements."""
    side = stored_side(x, transposed)
    return side if side and side.has_whole_steps else None


def stored_side(x: Parts, transposed: bool) -> Side | None:
    """The operand with any blocks and packing, or None if tensor cores cannot hold its elements."""
    codes, format, _ = x.data
    # Every value must be exact in float16, which tensor cores without FP8 multiply.
    if not isinstance(format, Format) or not (format.zero and format.subnormals):
        return None
    if format.max > 65504 or format.smallest_subnormal < 2.0**-24:
        return None
    codes, block = words_of(codes), x.block[-2:]
    if x.scheme is None:
        scales, kind = codes.new_ones((1, 1), dtype=torch.float32), SCALE_TYPES["float32"]
    else:
        scales, kind = x.scale, scale_type(x.scheme)
    if codes.dim() > 2:
        codes, scales = codes.flatten(0, -2), scales.flatten(0, -2)
        if len(scales) not in (1, len(codes)):
            return None
        block = len(codes) if len(scales) == 1 else 1, block[1]
    packed = geometry.packed_axis(x.scheme) % 2 if x.scheme and x.scheme.packed else None
    if transposed:
        codes, scales, block = codes.T, scales.T, block[::-1]
        packed = None if packed is None else 1 - packed
    return Side(codes, format, scales, kind, (block[0], block[1]), packed, x.tensor_scale)
