"""The kernels. Each program takes one tile, as `tiles.py` describes, with 64-bit indices."""

import triton
import triton.language as tl

from fp8kit._backends.triton.numbers import (
    INFINITY,
    MAX,
    QUIET_NAN,
    bits_of,
    decode,
    float_of,
    largest,
    magnitude_of,
    read,
    write,
)
from fp8kit._backends.triton.rounding import encode_any, encode_inside, generate
from fp8kit._backends.triton.scales import (
    choose,
    divide_by,
    keep_finite,
    multiply,
    prepare_division,
)


@triton.jit
def _locate(
    sizes: tl.tuple, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where each row of each chunk starts, which elements exist, and the same for their scales."""
    rows, columns, tiles_down, tiles_across, scale_rows, scale_columns, batch, batch_block = sizes
    program = tl.program_id(0)
    matrix = (program // tiles_across // tiles_down).to(tl.int64)
    down = (program // tiles_across % tiles_down).to(tl.int64) * TILE.down
    across = (program % tiles_across).to(tl.int64) * TILE.across
    down += tl.arange(0, TILE.down)[:, None, None, None]
    across += tl.arange(0, TILE.across)[None, None, :, None]
    top, left = down * TILE.rows, across * TILE.columns

    y, x = tl.arange(0, TILE.height)[None, :, None, None], tl.arange(0, TILE.width)
    starts = (matrix * rows + top + y) * columns + left
    inside = (top + y < rows) & (left + x < columns)
    if TILE.rows != TILE.height or TILE.columns != TILE.width:
        inside &= (y < TILE.rows) & (x < TILE.columns)

    scale_matrix, scale_matrices = matrix * 0, matrix * 0 + 1
    for axis in tl.static_range(len(batch) - 1, -1, -1):
        scale_matrix += matrix % batch[axis] // batch_block[axis] * scale_matrices
        scale_matrices *= (batch[axis] - 1) // batch_block[axis] + 1
        matrix //= batch[axis]
    scale_row = down // TILE.block_down if TILE.block_down else down * 0
    scale_column = across // TILE.block_across if TILE.block_across else across * 0
    scale_at = (scale_matrix * scale_rows + scale_row) * scale_columns + scale_column
    return starts, inside, scale_at, (top < rows) & (left < columns)


@triton.jit
def _amax(value: tl.tensor) -> tl.tensor:
    """The bits of each chunk's largest magnitude."""
    return tl.max(largest(value, 3), 1, keep_dims=True)


@triton.jit(do_not_specialize=["seed", "counter", "skipped"])
def narrow(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    random: tl.tensor,
    seed: tl.int64,
    counter: tl.int64,
    skipped: tl.int32,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    CAST: tl.constexpr,
    RANDOM: tl.constexpr,
    ALIGNED: tl.constexpr,
    SCALE: tl.constexpr,
    SCALING: tl.constexpr,
    GIVEN: tl.constexpr,
    CODE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Encode: `scales` are written if there is a `SCALING`, and a `TARGET` type decodes again.

    Scales that are read were either computed from this source or `GIVEN`.
    `RANDOM` says what `random` points to: the `"bits"`, the `"seed"`, or nothing.
    """
    starts, inside, scale_at, has_scale = _locate(sizes, TILE)
    at = starts + tl.arange(0, TILE.width)
    value = read(tl.load(source + at, inside, other=0), SOURCE, SCALE is None)

    if SCALE is not None:
        if SCALING is None:
            word = tl.load(scales + scale_at, has_scale, other=1)
        else:
            word = choose(_amax(value), SCALING, SCALE)
            tl.store(scales + scale_at, word, has_scale)
        scale = read(word, SCALE, False)
        FUSED: tl.constexpr = CAST.hardware != "" and not GIVEN
        quotient = divide_by(value, prepare_division(scale, SCALE, FUSED), SCALE, FUSED)
        if GIVEN:
            quotient = keep_finite(quotient, value)
        value = tl.where(magnitude_of(scale) > INFINITY, 0.0, quotient)

    bits = 0
    if RANDOM == "bits":
        bits = tl.load(random + at, inside, other=0).to(tl.int32) & 0xFFFF
    elif CAST.rounding == "stochastic":
        key = tl.load(random) if RANDOM == "seed" else seed
        bits = generate(key, counter, starts + skipped, TILE.width, ALIGNED)

    if TARGET is not None:
        rounded = decode(encode_any(value, bits, CAST).to(tl.int32), CODE)
        if not CODE.has_nan:  # NaN has no code and cannot raise, but the target can hold it
            rounded = float_of(tl.where(value != value, QUIET_NAN, bits_of(rounded)))
        tl.store(target + at, write(rounded, TARGET, CODE.fits_bfloat16), inside)
    elif value.dtype == tl.float64:
        tl.store(target + at, encode_any(value, bits, CAST), inside)
    elif (SCALE is not None and not GIVEN) or largest(value, None) <= CAST.largest_inside:
        tl.store(target + at, encode_inside(value, bits, CAST), inside)
    else:
        tl.store(target + at, encode_any(value, bits, CAST), inside)


@triton.jit
def widen(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    CODE: tl.constexpr,
    SCALE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Decode, and multiply if there are scales."""
    starts, inside, scale_at, has_scale = _locate(sizes, TILE)
    at = starts + tl.arange(0, TILE.width)
    value = decode(tl.load(source + at, inside, other=0).to(tl.int32), CODE)
    if SCALE is not None:
        scale = read(tl.load(scales + scale_at, has_scale, other=1), SCALE, False)
        value = multiply(value, scale, TARGET)
    tl.store(target + at, write(value, TARGET, SCALE is None and CODE.fits_bfloat16), inside)


@triton.jit
def measure(
    source: tl.tensor, amax: tl.tensor, sizes: tl.tuple, TILE: tl.constexpr, SOURCE: tl.constexpr
) -> None:
    """Raise the maxima of blocks that are too large for one program."""
    starts, inside, scale_at, has_scale = _locate(sizes, TILE)
    at = starts + tl.arange(0, TILE.width)
    value = read(tl.load(source + at, inside, other=0), SOURCE, False)
    tl.atomic_max(amax + scale_at, _amax(value), has_scale, sem="relaxed")


@triton.jit
def make_scales(
    source: tl.tensor,
    scales: tl.tensor,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    SCALE: tl.constexpr,
    SCALING: tl.constexpr,
    GIVEN: tl.constexpr,
) -> None:
    """Scales from maxima, or from `GIVEN` scales, of which the invalid ones become NaN."""
    starts, inside, _, _ = _locate(sizes, TILE)
    at = starts + tl.arange(0, TILE.width)
    value = read(tl.load(source + at, inside, other=0), SOURCE, False)
    bits = magnitude_of(value)
    if GIVEN:
        bits = tl.where(bits_of(value) <= 0, MAX + 1, bits)
    tl.store(scales + at, choose(bits, SCALING, SCALE), inside)
