"""Ways in which a kernel can misread one operand. A new cause is one record of `MISREADINGS`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit.testing._matmul.factor import Factor

# A description with `{}` for the operand's name, and how to make what the kernel then sees. That
# is made on demand, since a large operand has many variants with megabytes of scales each.
Variant = tuple[str, Callable[[], Factor]]
Variants = Iterator[Variant]

_E4M3, _E5M2, _E8M0 = map(Format.of, ("e4m3fn", "e5m2", "e8m0fnu"))
_FNUZ_OF = {_E4M3: Format.of("e4m3fnuz"), _E5M2: Format.of("e5m2fnuz")}
_FN_OF = {fnuz: fn for fn, fnuz in _FNUZ_OF.items()}
# What the bytes of a scale are taken for.
_OTHER_SCALE_TYPES: dict[Element, tuple[Element, ...]] = {
    _E4M3: (_E8M0, _E5M2, _FNUZ_OF[_E4M3], "uint8"),
    _E8M0: (_E4M3, "uint8"),
    "bfloat16": ("float16",),
    "float16": ("bfloat16",),
}
_BLOCKS = 16, 32, 64, 128, 256  # the sizes that kernels are written for
_FLOAT16_BIAS = 15


class Misreading(NamedTuple):
    """A cause, and the variants of it that would change an operand.

    Each is tried on `a`, on `b` and on both. With `mixes`, a's variant need not be b's.
    """

    cause: str
    variants: Callable[[Factor], Variants]
    mixes: bool = False


def _read_as(twins: dict[Format, Format], x: Factor) -> Variants:
    if isinstance(x.element, Format) and (twin := twins.get(x.element)):
        yield f"{{}} is read as {twin}", partial(replace, x, element=twin)


def _nibbles_swapped(x: Factor) -> Variants:
    if (axis := x.packed_axis) is not None:
        order = np.arange(x.words.shape[axis]) ^ 1
        text = "the two elements in each byte of {} are swapped"
        yield text, lambda: replace(x, words=x.words.take(order, axis))


def _nibbles_in_halves(x: Factor) -> Variants:
    """The low halves of a run of bytes are unpacked first, and then the high halves."""

    def read(span: int) -> Factor:
        order = np.arange(x.length).reshape(-1, span // 2, 2).mT.ravel()
        return replace(x, words=x.words.take(order, 2))

    for span in dict.fromkeys((*_BLOCKS, x.length)):
        if x.packed_axis == 2 and span > 2 and x.length % span == 0:
            text = f"of every {span} elements of {{}}, the even ones are put before the odd ones"
            yield text, partial(read, span)


def _subnormals_flushed(x: Factor) -> Variants:
    if isinstance(format := x.element, Format) and format.bits < 8 and format.subnormals:
        is_kept = np.abs(format.values) >= format.smallest_normal
        text = "the subnormal elements of {} are read as zeros"
        yield text, lambda: replace(x, words=x.words * is_kept.take(x.words))


def _scales_missing(x: Factor) -> Variants:
    def ones() -> Factor:
        return x.with_scales(np.ones(x.stored.words.shape, np.float32))

    if x.is_scaled:
        yield "{}'s scales are not applied", lambda: replace(ones(), tensor_scale=1.0)
    if x.tensor_scale != 1:
        yield "only {}'s tensor scale is applied", ones


def _scales_inverted(x: Factor) -> Variants:
    if x.is_scaled:
        text = "{} is divided by its scales"
        yield text, lambda: replace(x.with_scales(np.reciprocal(x.scale)), tensor_scale=1.0)
    if x.tensor_scale != 1:
        text = "{} is divided by its block scales"
        yield text, lambda: x.with_scales(1 / x.stored.values(np.float32))


def _tensor_scale_to_the(power: int, text: str, x: Factor) -> Variants:
    if x.tensor_scale != 1:
        yield text, partial(replace, x, tensor_scale=float(np.float64(x.tensor_scale) ** power))


def _scales_transposed(x: Factor) -> Variants:
    words, (lines, length), (height, width) = x.stored.words, x.words.shape[1:], x.block
    if min(words.shape[1:]) > 1:
        # Row-major memory read as column-major, and the reverse. For a square they are the same.
        text = "{}'s scales are read with their axes swapped"
        yield text, lambda: x.with_words(words.mT.reshape(words.shape))
        if words.shape[1] != words.shape[2]:
            yield text, lambda: x.with_words(words.reshape(words.mT.shape).mT)
    if height == width:
        return
    text, turned = "{}'s scales are applied along the wrong axis", (width, height)
    down, across = x.grid(turned)
    if lines == length or min(words.shape[1:]) > 1:
        yield text, lambda: x.with_words(_at(words, down, across, 1, down), turned)
    if min(words.shape[1:]) > 1:
        yield text, lambda: x.with_words(_at(words, down, across, across, 1), turned)


def _swizzled_as_plain(x: Factor) -> Variants:
    words, text = x.stored.words, "{}'s scales are swizzled in memory, and read in row order"
    if not _may_be_swizzled(x):
        return
    _, down, across = words.shape
    for stride in dict.fromkeys((across, packing.swizzled_shape(words.shape)[2])):
        yield text, lambda s=stride: x.with_words(_at(packing.swizzle(words), down, across, s, 1))  # type: ignore[misc]


def _plain_as_swizzled(x: Factor) -> Variants:
    words, text = x.stored.words, "{}'s scales are in row order in memory, and read as swizzled"
    if not _may_be_swizzled(x):
        return
    _, down, across = padded = packing.swizzled_shape(words.shape)
    read = partial(packing.unswizzle, shape=words.shape)
    yield text, lambda: x.with_words(read(_at(words, down, across, across, 1)))
    if padded[2] != words.shape[2]:  # the rows may have been padded too
        yield text, lambda: x.with_words(read(packing.pad_to_tiles(words)))


def _may_be_swizzled(x: Factor) -> bool:
    return x.stored.words.itemsize == 1 and x.stored.words.shape[2] > 1


def _wrong_block_size(x: Factor) -> Variants:
    words, (height, width) = x.stored.words, x.block

    def read(block: tuple[int, int], own_stride: bool) -> Factor:
        down, across = x.grid(block)
        stride = words.shape[2] if own_stride else across
        return x.with_words(_at(words, down, across, stride, 1), block)

    for size in _BLOCKS:
        if words.shape[2] > 1 and size != width and (size < x.length or size == 2 * width):
            text = f"{{}}'s scales are read as one for every {size} elements along K, not {width}"
            yield text, partial(read, (height, size), True)
            yield f"{text}, with rows to match", partial(read, (height, size), False)
        if words.shape[1] > 1 and height not in (1, size) and size < x.words.shape[1]:
            text = f"{{}}'s scales are read as one for every {size} rows or columns, not {height}"
            yield text, partial(read, (size, width), True)


def _not_advanced(x: Factor) -> Variants:
    """A kernel works in tiles, and every tile gets the scales of the first."""
    words = x.stored.words

    def read(axis: int, kept: int) -> Factor:
        return x.with_words(words.take(np.arange(words.shape[axis]) % kept, axis))

    for axis, what in (2, "elements along K"), (1, "rows or columns"):
        for tile in (odd << n for n in range(4, 11) for odd in (1, 3)):
            kept, rest = divmod(tile, x.block[axis - 1])
            if not rest and kept < words.shape[axis]:
                text = f"{{}}'s scales for the first {tile} {what} are used for all the others"
                yield text, partial(read, axis, kept)


def _wrong_bias(x: Factor) -> Variants:
    """FP8 elements are left to `fn_as_fnuz` and its reverse, which say more."""
    is_small = isinstance(x.element, Format) and x.element.bits < 8
    for part, format in ("scales", x.stored.element), ("elements", is_small and x.element):
        if not isinstance(format, Format):
            continue
        # Moving a code's bits into a float16 gives it that type's bias.
        others = [format.bias - 1, format.bias + 1, *[_FLOAT16_BIAS] * (format.bias < 14)]
        for bias in others:
            text = f"{{}}'s {part} are read with exponent bias {bias}, not {format.bias}"
            yield (
                text,
                partial(replace, x, tensor_scale=x.tensor_scale * 2.0 ** (format.bias - bias)),
            )


def _wrong_scale_type(x: Factor) -> Variants:
    for other in _OTHER_SCALE_TYPES.get(x.stored.element, ()):
        text = f"{{}}'s scales are read as {other}, not {x.stored.element}"
        yield text, partial(replace, x, stored=x.stored._replace(element=other))


def _at(
    words: npt.NDArray[Any], down: int, across: int, row_stride: int, column_stride: int
) -> npt.NDArray[Any]:
    """A grid of scales from each matrix's memory, by these strides. Beyond its end, bytes are 0."""
    memory = np.pad(words.reshape(len(words), -1), ((0, 0), (0, 1)))
    index = np.arange(down)[:, None] * row_stride + np.arange(across) * column_stride
    return memory.take(index, 1, mode="clip")


MISREADINGS = (
    Misreading("fn_as_fnuz", partial(_read_as, _FNUZ_OF), mixes=True),
    Misreading("fnuz_as_fn", partial(_read_as, _FN_OF), mixes=True),
    Misreading("scales_inverted", _scales_inverted, mixes=True),
    Misreading("scales_missing", _scales_missing, mixes=True),
    Misreading("scales_transposed", _scales_transposed, mixes=True),
    Misreading("nibbles_swapped", _nibbles_swapped),
    Misreading("nibbles_in_halves", _nibbles_in_halves),
    Misreading("subnormals_flushed", _subnormals_flushed),
    Misreading("swizzled_as_plain", _swizzled_as_plain),
    Misreading("plain_as_swizzled", _plain_as_swizzled),
    Misreading(
        "tensor_scale_missing", partial(_tensor_scale_to_the, 0, "{}'s tensor scale is not applied")
    ),
    Misreading(
        "tensor_scale_inverted",
        partial(_tensor_scale_to_the, -1, "{} is divided by its tensor scale"),
    ),
    Misreading(
        "tensor_scale_twice", partial(_tensor_scale_to_the, 2, "{}'s tensor scale is applied twice")
    ),
    Misreading("wrong_block_size", _wrong_block_size),
    Misreading("scales_not_advanced", _not_advanced),
    Misreading("wrong_exponent_bias", _wrong_bias),
    Misreading("wrong_scale_type", _wrong_scale_type),
)
