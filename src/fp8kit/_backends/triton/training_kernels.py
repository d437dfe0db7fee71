"""The kernels that quantize a matrix for both of its products, and that keep amax histories.

`SPAN` says what shares a scale: a small `"block"`, a whole `"line"`, or the `"matrix"`. The second
way has the first one's blocks transposed, and its codes are stored transposed too.
"""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import MAX, bits_of, float_of, magnitude_of, read
from fp8kit._backends.triton.rounding import encode_inside, generate
from fp8kit._backends.triton.scales import choose, divide_by, prepare_division


@triton.jit
def _load_tile(
    source: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row and column, and its values, which are zero past an edge."""
    across = tl.cdiv(columns, WIDTH)
    top, left = tl.program_id(0) // across * HEIGHT, tl.program_id(0) % across * WIDTH
    source += top.to(tl.int64) * columns + left
    # Each thread gets eight neighbouring rows, so that it can transpose words instead of bytes.
    y = tl.arange(0, 8)[:, None, None] + 8 * tl.arange(0, HEIGHT // 8)[None, :, None]
    x = tl.arange(0, WIDTH)[None, None, :]
    words = tl.load(source + (y * columns + x), (y < rows - top) & (x < columns - left), other=0)
    words = tl.reshape(tl.permute(words, (1, 0, 2)), (HEIGHT, WIDTH))
    value = read(words, SOURCE, False)
    if SOURCE.name == "bfloat16":
        # Triton 3.6 would move each store's change of layout up to a lone widening, and then
        # encode twice and spill. A second widening stops that, and LLVM folds it away.
        value = float_of(bits_of(value) & words.to(tl.uint16).to(tl.int32) << 16)
    return top, left, value


@triton.jit
def measure_both(
    source: tl.tensor,
    maxima: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    """Raise the matrix's one maximum; or those of its columns, and after them of its rows."""
    top, left, value = _load_tile(source, rows, columns, HEIGHT, WIDTH, SOURCE)
    magnitude = magnitude_of(value)
    if SPAN == "matrix":
        tl.atomic_max(maxima, tl.max(magnitude), sem="relaxed")
    else:
        y, x = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)
        tl.atomic_max(maxima + x, tl.max(magnitude, 0), x < columns, sem="relaxed")
        tl.atomic_max(maxima + columns + y, tl.max(magnitude, 1), y < rows, sem="relaxed")


@triton.jit
def _through_shared_memory(x: tl.tensor) -> tl.tensor:
    """The same vector, shared out afresh among the threads.

    After a reduction, many threads hold each maximum, and all of them would work out its scale.
    """
    return tl.gather(x, tl.arange(0, x.shape[0]), 0)


@triton.jit
def _encode(
    value: tl.tensor,
    word: tl.tensor,
    bits: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SCALE: tl.constexpr,
    CAST: tl.constexpr,
) -> tl.tensor:
    """A tile's codes, under a vector of scales for its `DOWN` by `ACROSS` blocks.

    The codes of a block whose scale is NaN are left as they come, since its values are NaN anyway.
    """
    blocks = tl.reshape(value, (DOWN, value.shape[0] // DOWN, ACROSS, value.shape[1] // ACROSS))
    FUSED: tl.constexpr = CAST.hardware != ""
    first, second, third = prepare_division(read(word, SCALE, False), SCALE, FUSED)
    # This also keeps Triton from encoding a second time in the layout of the transposed store.
    first, second = _through_shared_memory(first), _through_shared_memory(second)
    third = _through_shared_memory(third)
    SHAPE: tl.constexpr = (DOWN, 1, ACROSS, 1)
    divisor = tl.reshape(first, SHAPE), tl.reshape(second, SHAPE), tl.reshape(third, SHAPE)
    return encode_inside(
        tl.reshape(divide_by(blocks, divisor, SCALE, FUSED), value.shape), bits, CAST
    )


@triton.jit
def _block_maxima(value: tl.tensor, TALL: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """A vector with the bits of the largest magnitude in each of a tile's blocks."""
    DOWN: tl.constexpr = value.shape[0] // TALL
    ACROSS: tl.constexpr = value.shape[1] // WIDE
    magnitudes = tl.reshape(magnitude_of(value), (DOWN, TALL, ACROSS, WIDE))
    amax = tl.reshape(tl.max(tl.max(magnitudes, 3), 1), (DOWN * ACROSS,))
    return _through_shared_memory(amax)


@triton.jit
def _store_scales(
    scales: tl.tensor,
    strides: tl.tuple,
    word: tl.tensor,
    first: tl.tuple,
    size: tl.tuple,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    number = tl.arange(0, word.shape[0])
    y, x = first[0] // TALL + number // (WIDTH // WIDE), first[1] // WIDE + number % (WIDTH // WIDE)
    at = y.to(tl.int64) * strides[0] + x.to(tl.int64) * strides[1]
    tl.store(scales + at, word, (y * TALL < size[0]) & (x * WIDE < size[1]))


@triton.jit
def _delayed_scale(
    value: tl.tensor,
    maxima: tl.tensor,
    peak: tl.tensor,
    SCALE: tl.constexpr,
    SCALING: tl.constexpr,
    MEASURED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The scale to divide by; the one to store, with the amax; and whether this program stores.

    Unless the matrix was `MEASURED`, its amax is taken here, and the last program knows it.
    """
    basis = tl.load(peak)
    if MEASURED:
        amax, stores = tl.load(maxima), tl.program_id(0) == 0
        basis = tl.where(basis > 0, basis, amax)
    else:
        tl.atomic_max(maxima, tl.max(magnitude_of(value)), sem="relaxed")
        stores = tl.atomic_add(maxima + 1, 1, sem="acq_rel") == tl.num_programs(0) - 1
        amax = tl.load(maxima, volatile=True)
    # Inf or NaN must end as a NaN scale, since the format may have neither.
    stored = choose(tl.where(amax > MAX, amax, basis), SCALING, SCALE)
    return choose(basis, SCALING, SCALE), stored, amax, stores


@triton.jit
def quantize_both(
    source: tl.tensor,
    row_codes: tl.tensor,
    row_scales: tl.tensor,
    row_strides: tl.tuple,
    column_codes: tl.tensor,
    column_scales: tl.tensor,
    column_strides: tl.tuple,
    maxima: tl.tensor,
    peak: tl.tensor,
    amax_out: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    MEASURED: tl.constexpr,
    ALIGNED: tl.constexpr,
    SOURCE: tl.constexpr,
    SCALE: tl.constexpr,
    SCALING: tl.constexpr,
    CAST: tl.constexpr,
) -> None:
    """Read a tile once, and write its codes and scales each way whose pointers are not None."""
    top, left, value = _load_tile(source, rows, columns, HEIGHT, WIDTH, SOURCE)
    y, x, bits = tl.arange(0, HEIGHT), tl.arange(0, WIDTH), 0
    if CAST.rounding == "stochastic":
        starts = tl.reshape((top + y).to(tl.int64) * columns + left, (1, HEIGHT, 1, 1))
        bits = tl.reshape(generate(tl.load(seed), 0, starts, WIDTH, ALIGNED), (HEIGHT, WIDTH))

    if SPAN == "matrix":
        if peak is None:
            word = choose(tl.load(maxima), SCALING, SCALE)
            stored, stores = word, tl.program_id(0) == 0
        else:
            word, stored, amax, stores = _delayed_scale(
                value, maxima, peak, SCALE, SCALING, MEASURED
            )
            tl.store(amax_out, amax, stores)
            # Whatever lies beyond this is clipped alike, and could overflow the division.
            limit = float_of(tl.full((), SCALING.max_bits, tl.int32)) * read(word, SCALE, False) * 2
            value = tl.minimum(tl.maximum(value, -limit), limit)
        codes = _encode(value, word[None], bits, 1, 1, SCALE, CAST)
        if row_codes is not None:
            tl.store(row_scales, stored, stores)
        if column_codes is not None:
            tl.store(column_scales, stored, stores)
    elif SPAN == "block":  # both at once, so that the magnitudes leave the registers early
        row_maxima, column_maxima = (
            _block_maxima(value, TALL, WIDE),
            _block_maxima(value, WIDE, TALL),
        )

    first, size, has_y, has_x = (top, left), (rows, columns), y < rows - top, x < columns - left
    if row_codes is not None:
        if SPAN == "line":
            word = choose(tl.load(maxima + columns + top + y, has_y, other=0), SCALING, SCALE)
            tl.store(row_scales + top + y, word, y < tl.where(left == 0, rows - top, 0))
            codes = _encode(value, word, bits, HEIGHT, 1, SCALE, CAST)
        elif SPAN == "block":
            word = choose(row_maxima, SCALING, SCALE)
            codes = _encode(value, word, bits, HEIGHT // TALL, WIDTH // WIDE, SCALE, CAST)
            _store_scales(row_scales, row_strides, word, first, size, TALL, WIDE, WIDTH)
        row_codes += top.to(tl.int64) * columns + left
        tl.store(row_codes + (y[:, None] * columns + x), codes, has_y[:, None] & has_x)
    if column_codes is not None:
        if SPAN == "line":
            word = choose(tl.load(maxima + left + x, has_x, other=0), SCALING, SCALE)
            tl.store(column_scales + left + x, word, x < tl.where(top == 0, columns - left, 0))
            codes = _encode(value, word, bits, 1, WIDTH, SCALE, CAST)
        elif SPAN == "block":
            if TALL != WIDE or row_codes is None:
                word = choose(column_maxima, SCALING, SCALE)
                codes = _encode(value, word, bits, HEIGHT // WIDE, WIDTH // TALL, SCALE, CAST)
            _store_scales(column_scales, column_strides, word, first, size, WIDE, TALL, WIDTH)
        column_codes += left.to(tl.int64) * rows + top
        tl.store(column_codes + (y[:, None] + x * rows), codes, has_y[:, None] & has_x)


@triton.jit
def advance(
    old: tl.tensor,
    new: tl.tensor,
    peaks: tl.tensor,
    seen: tl.tuple,
    length: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Push each positive, finite amax onto one layer's histories, and find their maxima.

    All are float32 bits. `seen` has an array over the layers for each role, and a layer has four
    places in `peaks`.
    """
    layer = tl.program_id(0)
    for role in tl.static_range(len(seen)):
        start = (layer * len(seen) + role).to(tl.int64) * length
        amax = tl.load(seen[role] + layer)
        shift = ((amax > 0) & (amax <= MAX)).to(tl.int32)
        peak = tl.zeros((STEP,), tl.int32)
        for first in range(0, length, STEP):
            at = first + tl.arange(0, STEP)
            kept = tl.load(old + start + at - shift, (at >= shift) & (at < length), other=0)
            values = tl.where(at < shift, amax, kept)
            tl.store(new + start + at, values, at < length)
            peak = tl.maximum(peak, values)
        tl.store(peaks + layer * 4 + role, tl.max(peak))
