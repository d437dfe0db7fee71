"""`pack`, `unpack`, `swizzle` and `unswizzle`: the layouts that FP4 and MX kernels read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fp8kit._backends import packing
from fp8kit._backends.libraries import describe
from fp8kit._backends.protocol import Array, Operand
from fp8kit._ops.arguments import as_codes
from fp8kit._ops.array_types import ArrayLike, Kind
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_integer


def pack(codes: ArrayLike[Kind], *, axis: int = -1) -> Kind:
    """Put two 4-bit codes in each byte, the even one in the low four bits.

    Args:
        codes: uint8 codes below 16, or an array of a format of at most 4 bits. A higher code raises
            `ValueError`. On a GPU or in a trace, it loses its high bits instead.
        axis: The axis that becomes half as long. Its length must be even.

    >>> pack([1, 2, 3, 15]).tolist() == [0x21, 0xF3]
    True
    """
    array, element, library = source = as_codes(describe(codes), "uint8")
    if element != "uint8" and not (isinstance(element, Format) and element.bits <= 4):
        raise TypeError(f"pack takes uint8 codes, or a format of at most 4 bits; got {element}")
    axis, words = _from_the_end(axis, source), library.view(array, "uint8")
    if words.shape[axis] % 2:
        raise ValueError(f"two codes share a byte, and axis {axis} has {words.shape[axis]}: pad it")
    if not _can_be_read(source):
        words = words & 15
    elif (highest := library.host(words).max(initial=0)) > 15:
        raise ValueError(f"codes of 4 bits lie in 0..15; got {highest}. Is it packed already?")
    packed: Kind = library.contiguous(packing.pack(words, axis))
    return packed


def unpack(packed: ArrayLike[Kind], *, axis: int = -1) -> Kind:
    """The uint8 codes that `pack` was given, for `decode`.

    Args:
        packed: uint8, or torch's `float4_e2m1fn_x2`.
        axis: The axis that becomes twice as long.

    >>> unpack([0x21, 0xF3]).tolist()
    [1, 2, 3, 15]
    """
    array, element, library = source = as_codes(describe(pairs_as_bytes(packed)), "uint8")
    if element != "uint8":
        raise TypeError(f"packed codes must be uint8; got an array of {element}")
    axis = _from_the_end(axis, source)
    codes: Kind = library.contiguous(packing.unpack(array, axis, library.functions))
    return codes


def swizzle(scale: ArrayLike[Kind]) -> Kind:
    """Block scales in the order that Blackwell's tensor cores, cuBLAS and CUTLASS read.

    Each matrix is padded with zero bytes to multiples of 128 rows and 4 columns. The result has
    that shape and the same dtype, and its memory holds one tile of 128 by 4 after another.

    Args:
        scale: Of shape `(..., rows, blocks along K)`. For the weight `w` of `x @ w.T`, that is
            `w.scale`.

    >>> import numpy as np
    >>> swizzle(np.arange(512).reshape(128, 4)).ravel()[:10].tolist()
    [0, 1, 2, 3, 128, 129, 130, 131, 256, 257]
    """
    source = describe(scale)
    if len(shape := tuple(source.array.shape)) < 2:
        raise ValueError(f"scales need two axes to be swizzled; got shape {shape}")
    swizzled: Kind = _moved(source, lambda words: packing.swizzle(words, source.library.functions))
    return swizzled


def unswizzle(swizzled: ArrayLike[Kind], shape: Sequence[int]) -> Kind:
    """The scales that `swizzle` was given.

    Args:
        swizzled: In any shape, such as flat, that has as many elements as `swizzle` gives.
        shape: That of the result, without the padding.

    >>> import numpy as np
    >>> unswizzle(swizzle(np.ones((3, 2), "uint8")).ravel(), (3, 2)).tolist()
    [[1, 1], [1, 1], [1, 1]]
    """
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a tuple such as (128, 4); got {shape!r}")
    source, plain = describe(swizzled), tuple(require_integer("a size", size) for size in shape)
    if len(plain) < 2 or min(plain) < 0:
        raise ValueError(f"shape must be that of matrices of scales; got {plain}")
    found, padded = tuple(source.array.shape), packing.swizzled_shape(plain)
    if math.prod(found) != math.prod(padded):
        raise ValueError(f"scales of shape {plain} are swizzled into {padded}; got {found}")
    scale: Kind = _moved(source, lambda x: packing.unswizzle(x, plain, source.library.functions))
    return scale


def pairs_as_bytes(x: Any) -> Any:
    """A tensor of torch's `float4_e2m1fn_x2` as uint8, and anything else as it is."""
    if str(getattr(x, "dtype", "")) != "torch.float4_e2m1fn_x2":
        return x
    import torch

    return x.view(torch.uint8)


def _can_be_read(x: Operand) -> bool:
    """Whether its values are at hand, and reading them waits for no device."""
    if x.library.name != "torch":
        return x.library.device(x.array) == "cpu"
    import torch

    from fp8kit._backends.libraries.torch import is_ordinary

    return not torch.compiler.is_compiling() and is_ordinary(x.array)


def _from_the_end(axis: int, x: Operand) -> int:
    axis, rank = require_integer("axis", axis), len(x.array.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"an array of shape {tuple(x.array.shape)} has no axis {axis}")
    return axis % rank - rank


def _moved(x: Operand, rearrange: Callable[[Array], Array]) -> Array:
    """A format's values move as bytes, since not every library can join them, or has a zero."""
    array, element, library = x
    if not isinstance(element, Format):
        return library.contiguous(rearrange(array))
    return library.view(library.contiguous(rearrange(library.view(array, "uint8"))), element)
