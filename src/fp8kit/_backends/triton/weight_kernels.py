"""The kernels that multiply wide activations by narrow weights, rounding neither to 16 bits.

The weights have a row for each output. Their `layout` is the two strides and the two lengths of
their bytes, and `blocks` is as in `product_kernels`. `PACKED` is the axis along which two codes
share a byte, or None. Without a `CODE`, the card's own instructions widen the codes.
"""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import (
    INFINITY,
    QUIET_NAN,
    bits_of,
    decode,
    float_of,
    magnitude_of,
    read,
)
from fp8kit._backends.triton.product_kernels import finish


@triton.jit
def _top_half(value: tl.tensor) -> tl.tensor:
    return (bits_of(value) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _pieces(value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 values whose exact sum is a float32. Inf and NaN go into the first alone."""
    is_nan = magnitude_of(value) > INFINITY
    first = float_of(tl.where(is_nan, QUIET_NAN, bits_of(value) & -0x10000))
    rest = tl.where(magnitude_of(value) < INFINITY, value - first, 0.0)
    last = rest - float_of(bits_of(rest) & -0x10000)
    return _top_half(first), _top_half(rest), _top_half(last)


@triton.jit
def _load_codes(
    codes: tl.tensor,
    layout: tl.tuple,
    corner: tl.tuple,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """A tile with one code for each weight, and zeros past the edges."""
    ACROSS: tl.constexpr = 2 if PACKED == 0 else 1
    ALONG: tl.constexpr = 2 if PACKED == 1 else 1
    x = tl.multiple_of(corner[0] // ACROSS, WIDTH // ACROSS) + tl.arange(0, WIDTH // ACROSS)
    k = tl.multiple_of(corner[1] // ALONG, STEP // ALONG) + tl.arange(0, STEP // ALONG)
    places = codes + x[:, None] * layout[0] + k.to(tl.int64)[None, :] * layout[1]
    tile = tl.load(places, (x < layout[2])[:, None] & (k < layout[3])[None, :], other=0.0)
    if PACKED == 0:
        tile = tl.trans(tl.interleave(tl.trans(tile) & 15, tl.trans(tile) >> 4))
    elif PACKED == 1:
        tile = tl.interleave(tile & 15, tile >> 4)
    return tile


@triton.jit
def _load_scales(
    scales: tl.tensor,
    blocks: tl.tuple,
    corner: tl.tuple,
    columns: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PATCH: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """The scale of each weight of a tile, read once for each `PATCH` that lies within a block."""
    ACROSS: tl.constexpr = WIDTH // PATCH.width
    ALONG: tl.constexpr = STEP // PATCH.depth
    x = corner[0] + tl.arange(0, ACROSS) * PATCH.width
    k = corner[1] + tl.arange(0, ALONG) * PATCH.depth
    # Where a patch is a whole block, the compiler can see that neighbours are adjacent in memory.
    if PATCH.is_block:
        row = corner[0] // PATCH.width + tl.arange(0, ACROSS)
        place = corner[1] // PATCH.depth + tl.arange(0, ALONG)
    else:
        row, place = x // blocks[2], k // blocks[3]
    places = scales + row[:, None] * blocks[0] + place.to(tl.int64)[None, :] * blocks[1]
    words = tl.load(places, (x < columns)[:, None] & (k < depth)[None, :], other=0)
    values = read(words, SCALE, False)[:, None, :, None]
    spread = tl.broadcast_to(values, (ACROSS, PATCH.width, ALONG, PATCH.depth))
    return tl.reshape(spread, (WIDTH, STEP))


@triton.jit
def _widened(
    codes: tl.tensor, scales: tl.tensor, CODE: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The elements, times any scales, in a 16-bit type that the caller knows to hold them."""
    if CODE is None and scales is None:
        # Triton's direct way from e5m2 to bfloat16 makes Inf and NaN finite.
        halves = (codes.to(tl.float16) if codes.dtype == tl.float8e5 else codes).to(HALF)
    else:
        if CODE is None:
            values = codes.to(tl.float16).to(tl.float32)
        else:
            values = decode(codes.to(tl.int32), CODE)
        if scales is not None:
            values *= scales
        halves = values.to(HALF) if tl.float16 == HALF else _top_half(values)
    return halves


@triton.jit(do_not_specialize=["rows"])
def multiply_wide(
    inputs: tl.tensor,
    codes: tl.tensor,
    layout: tl.tuple,
    target: tl.tensor,
    bias: tl.tensor,
    tensor_scale: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tuple,
    rows: tl.int64,
    columns: tl.tensor,
    depth: tl.tensor,
    share: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    SOURCE: tl.constexpr,
    PIECES: tl.constexpr,
    SCALED: tl.constexpr,
    PATCH: tl.constexpr,
    PACKED: tl.constexpr,
    CODE: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Wide rows times codes, over one `share` of K. `target` has a matrix for each share.

    `SCALED` names what the scales multiply, and `PIECES` counts the 16-bit terms of an activation.
    The tile is held transposed, since tensor cores want their left operand to be the larger.
    """
    HALF: tl.constexpr = tl.float16 if SOURCE.name == "float16" and PIECES == 1 else tl.bfloat16
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH)
    program = tl.program_id(0).to(tl.int64)
    split, left = program // down // across, program // down % across * WIDTH
    y, x = program % down * HEIGHT + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)
    column = tl.minimum(x, columns - 1)
    if SCALED != "weights":
        scales += (column if SCALED == "sums" else left) // blocks[2] * blocks[0]

    total = tl.zeros((WIDTH, HEIGHT), tl.float32)
    first = split.to(tl.int32) * share
    for start in range(first, tl.minimum(first + share, depth), STEP):
        k, corner = tl.multiple_of(start, STEP) + tl.arange(0, STEP), (left, start)
        tile = _load_codes(codes, layout, corner, WIDTH, STEP, PACKED)
        present = (k[:, None] < depth) & (y[None, :] < rows)
        words = tl.load(inputs + y[None, :] * depth + k[:, None], present, other=0)
        if SCALED == "weights":
            each = _load_scales(scales, blocks, corner, columns, depth, WIDTH, STEP, PATCH, SCALE)
            weights = _widened(tile, each, CODE, HALF)
        else:
            weights = _widened(tile, None, CODE, HALF)

        # Each step's sum starts from zero, since tensor cores truncate theirs.
        if PIECES == 1:
            partial = tl.dot(weights, words.to(HALF, bitcast=True))
        else:
            values = read(words, SOURCE, False)
            if SCALED == "inputs":
                along = tl.load(scales + (k // blocks[3]).to(tl.int64) * blocks[1], k < depth, 0)
                values *= read(along, SCALE, False)[:, None]
            high, middle, low = _pieces(values)
            partial = tl.dot(weights, middle, tl.dot(weights, low) if PIECES == 3 else None)
            partial = tl.dot(weights, high, partial)

        if SCALED == "sums":
            word = tl.load(scales + (start // blocks[3]).to(tl.int64) * blocks[1])
            scale = read(word, SCALE, False)[:, None]
            total = tl.fma(partial, tl.broadcast_to(scale, partial.shape), total)
        else:  # Triton would turn a plain addition into one long sum on the tensor cores
            total = tl.fma(partial, tl.full(partial.shape, 1, tl.float32), total)

    if tensor_scale is not None:
        total *= tl.load(tensor_scale)
    inside = (y < rows)[None, :] & (x < columns)[:, None]
    result = finish(total, bias, column[:, None], BIAS, TARGET)
    tl.store(target + (split * rows + y[None, :]) * columns + x[:, None], result, inside)


@triton.jit
def widen_weights(
    codes: tl.tensor,
    layout: tl.tuple,
    target: tl.tensor,
    strides: tl.tuple,
    scales: tl.tensor,
    blocks: tl.tuple,
    columns: tl.tensor,
    depth: tl.tensor,
    SIDE: tl.constexpr,
    PATCH: tl.constexpr,
    PACKED: tl.constexpr,
    CODE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Write the elements as bfloat16, times their scales if there is a `PATCH`."""
    program, steps = tl.program_id(0), tl.cdiv(depth, SIDE)
    corner = (program // steps).to(tl.int64) * SIDE, (program % steps).to(tl.int64) * SIDE
    tile = _load_codes(codes, layout, corner, SIDE, SIDE, PACKED)
    if PATCH is None:
        weights = _widened(tile, None, CODE, tl.bfloat16)
    else:
        each = _load_scales(scales, blocks, corner, columns, depth, SIDE, SIDE, PATCH, SCALE)
        weights = _widened(tile, each, CODE, tl.bfloat16)
    x, k = corner[0] + tl.arange(0, SIDE)[:, None], corner[1] + tl.arange(0, SIDE)[None, :]
    words = weights.to(tl.int16, bitcast=True)
    tl.store(target + x * strides[0] + k * strides[1], words, (x < columns) & (k < depth))


@triton.jit
def split_inputs(
    inputs: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tuple,
    size: tl.tensor,
    depth: tl.tensor,
    STEP: tl.constexpr,
    SOURCE: tl.constexpr,
    PIECES: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Write a bfloat16 matrix for each piece of the inputs, times any scales along K."""
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    values = read(tl.load(inputs + at, at < size, other=0), SOURCE, False)
    if SCALE is not None:
        values *= read(tl.load(scales + at % depth // blocks[3] * blocks[1]), SCALE, False)
    pieces = _pieces(values)
    for piece in tl.static_range(PIECES):
        tl.store(target + at, pieces[piece].to(tl.int16, bitcast=True), at < size)
        target += size


@triton.jit
def add_splits(
    sums: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    tensor_scale: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tuple,
    splits: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Add matrices of sums in order, so that the result is the same every time, and scale it."""
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    total, column = tl.zeros((STEP,), tl.float32), at % columns
    for _ in range(splits):
        total += tl.load(sums + at, at < size, other=0.0)
        sums += size
    if SCALE is not None:
        total *= read(tl.load(scales + column // blocks[2] * blocks[0]), SCALE, False)
    if tensor_scale is not None:
        total *= tl.load(tensor_scale)
    tl.store(target + at, finish(total, bias, column, BIAS, TARGET), at < size)
