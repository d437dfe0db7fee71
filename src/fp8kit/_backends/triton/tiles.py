"""How an array and its blocks are cut into the tiles of kernel programs.

A contiguous array is seen as a batch of matrices. A chunk is a rectangle that lies in one block,
padded to powers of two. A tile has the shape [chunks down, height, chunks across, width].
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fp8kit._spec.scheme import Shape

TILE = 2048  # elements
_WARP = 512  # elements for each warp
_LARGEST_FUSED_BLOCK = 32768  # what a program's registers hold


@dataclass(frozen=True)
class Tile:
    """The constants of a tile. `rows` and `columns` are a chunk's size without its padding.

    A block is `block_down` by `block_across` chunks, where 0 stands for a whole axis.
    """

    down: int
    height: int
    across: int
    width: int
    rows: int
    columns: int
    block_down: int = 0
    block_across: int = 0


class Tiling(NamedTuple):
    """How one kernel launch covers an array. Kernels take `sizes` as an argument."""

    tile: Tile
    programs: int
    warps: int
    whole_blocks: bool
    # Rows and columns of elements, of tiles and of scales; then the batch's shape and block.
    sizes: tuple[int, int, int, int, int, int, Shape, Shape]

    @property
    def starts_at_eights(self) -> bool:
        """Whether every row of a chunk begins at a multiple of eight elements."""
        rows, columns, *_, batch, _ = self.sizes
        return self.tile.columns % 8 == 0 and (columns % 8 == 0 or rows * math.prod(batch) == 1)


@functools.lru_cache(maxsize=1024)
def tiling(shape: Shape, block: Shape, fuse: bool, size: int = TILE) -> Tiling:
    """Cut an array into tiles. With `fuse`, chunks are whole blocks if a program can hold one."""
    *batch, (rows, block_rows), (columns, block_columns) = _fewest_axes(shape, block)
    # Blocks that are tall and narrow are read side by side, or memory would be read in slivers.
    least_row = max(block_columns, min(columns, 64))
    area = _power_above(block_rows) * _power_above(least_row)
    fuse = fuse and area <= _LARGEST_FUSED_BLOCK and all(edge == 1 for _, edge in batch)
    if fuse:
        # The length of a whole axis is a run-time value, so that token counts share kernels.
        chunk_rows = _power_above(rows) if block_rows == rows else block_rows
        chunk_columns = _power_above(columns) if block_columns == columns else block_columns
        size = max(size, area)
    else:
        chunk_columns = min(_power_within(block_columns, columns), size)
        # Long rows matter more than tall chunks, up to a few cache lines.
        row_length = max(chunk_columns, min(_power_above(columns), 256))
        chunk_rows = min(_power_within(block_rows, rows), size // row_length)
    height, width = _power_above(chunk_rows), _power_above(chunk_columns)
    chunks_down, chunks_across = -(-rows // chunk_rows), -(-columns // chunk_columns)
    across = min(max(size // (height * width), 1), _power_above(chunks_across))
    down = min(max(size // (height * width * across), 1), _power_above(chunks_down))

    lengths, edges = tuple(length for length, _ in batch), tuple(edge for _, edge in batch)
    tiles = -(-chunks_down // down), -(-chunks_across // across)
    scales = -(-rows // block_rows), -(-columns // block_columns)
    in_block = (
        0 if block_rows == rows else block_rows // chunk_rows,
        0 if block_columns == columns else block_columns // chunk_columns,
    )
    return Tiling(
        Tile(down, height, across, width, chunk_rows, chunk_columns, *in_block),
        programs=math.prod(lengths + tiles),
        warps=min(max(down * height * across * width // _WARP, 1), 16),
        whole_blocks=fuse,
        sizes=(rows, columns, *tiles, *scales, lengths, edges),
    )


def flat_tiling(count: int) -> Tiling:
    """The tiling for verbs without scales. One tile shape, and so one kernel, serves any size."""
    tile, programs = Tile(1, 1, 1, TILE, 1, TILE), -(-count // TILE)
    return Tiling(tile, programs, TILE // _WARP, False, (1, count, 1, programs, 1, 1, (), ()))


def _fewest_axes(shape: Shape, block: Shape) -> list[tuple[int, int]]:
    """At least two axes, each as its length and its block size, joined as in `csrc/grid.cpp`."""
    axes = [(1, 1)]
    for length, edge in zip(shape, block, strict=True):
        last_length, last_edge = axes[-1]
        if edge == length or (last_edge == 1 and length % edge == 0):
            axes[-1] = last_length * length, last_edge * edge
        else:
            axes.append((length, edge))
    return axes if len(axes) > 1 else [(1, 1), *axes]


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _power_within(edge: int, length: int) -> int:
    """The largest power of two whose multiples never cross the end of a block."""
    return _power_above(length) if edge == length else edge & -edge
