"""The kernels of a product on tensor cores. Both factors have a row for each output, along K."""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import QUIET_NAN, bits_of, float_of, write


@triton.jit
def gather(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    padded: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """Copy a matrix of any layout into contiguous rows that end in zeros."""
    across = tl.cdiv(padded, SIDE)
    y = (tl.program_id(0) // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    x = (tl.program_id(0) % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    words = tl.load(source + y * row_stride + x * stride, (y < rows) & (x < depth), other=0)
    tl.store(target + y * padded + x, words, (y < rows) & (x < padded))


@triton.jit
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    a_blocks: tl.tuple,
    b_blocks: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    ONE_B_SCALE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """After every `STEP` products, the tensor cores' sum is scaled and added to a float32 total.

    Scales are float32, with a row for each block along K. A factor's blocks are given as the length
    of those rows, a block's size along them, and its size along K in steps.
    """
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
    a_scales += row // a_blocks[1]
    b_scales += (left if ONE_B_SCALE else column) // b_blocks[1]

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(depth // STEP):
        a_scale = tl.load(a_scales + (step // a_blocks[2]).to(tl.int64) * a_blocks[0])
        b_scale = tl.load(b_scales + (step // b_blocks[2]).to(tl.int64) * b_blocks[0])
        scale = (a_scale * b_scale)[:, None] if ONE_B_SCALE else a_scale[:, None] * b_scale[None, :]
        partial = tl.dot(tl.load(a), tl.load(b))
        total = tl.fma(partial, tl.broadcast_to(scale, partial.shape), total)
        a += STEP
        b += STEP

    if bias is not None:
        total += tl.load(bias + column)[None, :]
    total = float_of(tl.where(total != total, QUIET_NAN, bits_of(total)))
    inside = (y < rows)[:, None] & (x < columns)[None, :]
    tl.store(target + y[:, None] * columns + x[None, :], write(total, TARGET, False), inside)
