"""The kernels of a product on tensor cores. Both factors have a row for each output, along K.

A factor's `blocks` are its scales' strides across rows and along K, then a block's size along each.
"""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import QUIET_NAN, bits_of, float_of, read, write


@triton.jit
def gather(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    padded: tl.tensor,
    strides: tl.tuple,
    SIDE: tl.constexpr,
) -> None:
    """Copy a matrix of any layout into contiguous rows that end in zeros."""
    across = tl.cdiv(padded, SIDE)
    y = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    x = (tl.program_id(0) % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    words = tl.load(source + y * strides[0] + x * strides[1], (y < rows) & (x < depth), other=0)
    tl.store(target + y * padded + x, words, (y < rows) & (x < padded))


@triton.jit
def arrange_scales(
    source: tl.tensor,
    target: tl.tensor,
    shape: tl.tuple,
    depth: tl.tensor,
    strides: tl.tuple,
    target_strides: tl.tuple,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copy scales into float32 of another layout, whose rows may be longer than `depth`."""
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    y, x = at // shape[1], at % shape[1]
    words = tl.load(source + y * strides[0] + x * strides[1], (y < shape[0]) & (x < depth), other=0)
    place = target + y * target_strides[0] + x * target_strides[1]
    tl.store(place, read(words, SCALE, False), y < shape[0])


@triton.jit
def swizzle(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
) -> None:
    """Lay out one tile of 128 by 4 byte scales as Blackwell's tensor cores read it."""
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(depth, 4)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, 4)[None, :]
    y, x = tile // across * ROWS + row, tile % across * 4 + column
    words = tl.load(source + y * strides[0] + x * strides[1], (y < rows) & (x < depth), other=0)
    tl.store(target + tile * (4 * ROWS) + row % 32 * 16 + row // 32 * 4 + column, words)


@triton.jit
def finish(
    total: tl.tensor, bias: tl.tensor, column: tl.tensor, BIAS: tl.constexpr, TARGET: tl.constexpr
) -> tl.tensor:
    """The words of the result, from its float32 sums."""
    if BIAS is not None:
        total += read(tl.load(bias + column), BIAS, False)
    return write(float_of(tl.where(total != total, QUIET_NAN, bits_of(total))), TARGET, False)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    a_scales: tl.tensor,
    a_blocks: tl.tuple,
    b_scales: tl.tensor,
    b_blocks: tl.tuple,
    rows: tl.int64,
    columns: tl.tensor,
    depth: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    ONE_B_SCALE: tl.constexpr,
    A_SCALE: tl.constexpr,
    B_SCALE: tl.constexpr,
    BIAS: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """After every `STEP` products, the tensor cores' sum is scaled and added to a float32 total."""
    # Programs that run together share 16 bands of a and few of b, which stay in the L2 cache.
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH)
    first, within = tl.program_id(0) // (16 * across) * 16, tl.program_id(0) % (16 * across)
    bands = tl.minimum(down - first, 16)
    top, left = (
        (first + within % bands).to(tl.int64) * HEIGHT,
        (within // bands).to(tl.int64) * WIDTH,
    )
    y, x, k = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH), tl.arange(0, STEP)

    # Past an edge, the last row is read again and never stored.
    row, column = tl.minimum(y, rows - 1), tl.minimum(x, columns - 1)
    a += row[:, None] * depth + k[None, :]
    b += column[None, :] * depth + k[:, None]
    a_scales += row // a_blocks[2] * a_blocks[0]
    b_scales += (left if ONE_B_SCALE else column) // b_blocks[2] * b_blocks[0]

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, depth, STEP):
        a_word = tl.load(a_scales + (start // a_blocks[3]).to(tl.int64) * a_blocks[1])
        b_word = tl.load(b_scales + (start // b_blocks[3]).to(tl.int64) * b_blocks[1])
        a_scale, b_scale = read(a_word, A_SCALE, False), read(b_word, B_SCALE, False)
        scale = (a_scale * b_scale)[:, None] if ONE_B_SCALE else a_scale[:, None] * b_scale[None, :]
        partial = tl.dot(tl.load(a), tl.load(b))
        total = tl.fma(partial, tl.broadcast_to(scale, partial.shape), total)
        a += STEP
        b += STEP

    inside = (y < rows)[:, None] & (x < columns)[None, :]
    words = finish(total, bias, column[None, :], BIAS, TARGET)
    tl.store(target + y[:, None] * columns + x[None, :], words, inside)
