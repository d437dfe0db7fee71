"""Which elements of a weight each stored scale covers. A shape with two readings gets none."""

import math
from typing import Literal, NamedTuple

from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._dialects.declaration import CHANNEL, Declaration, LayerScaling
from fp8kit.checkpoint._files import FileTensor, Source

_BLOCK_SIDES = (16, 32, 64, 128, 256)
_USUAL_BLOCKS = [(height, side) for side in _BLOCK_SIDES for height in (1, side)]
_COLUMNS = (-1, 1)


class Fit(NamedTuple):
    """A scale, seen with one element for each block, and how its stored shape departs from custom.

    "reshaped" is a shape that the dialect's loaders are known not to take, and "special" one that
    only the loaders of some models take.
    """

    scale: FileTensor
    block: Shape | None
    departure: Literal["reshaped", "special"] | None = None


def fit(
    weight: FileTensor,
    scale: FileTensor,
    declared: LayerScaling | None,
    declaration: Declaration,
    source: Source,
) -> Fit | None:
    """By the declared block if the shapes bear it out, and otherwise by the shapes alone."""
    shape, stored = weight.shape, scale.shape
    if declared and (block := declared.block) and len(block) <= len(shape):
        if slabs := _in_slabs(weight, scale, block, source):
            return slabs
        if declaration.stacks_are_transposed and len(shape) == 3 and block == CHANNEL:
            block = (1, -1, 1)
            stored = _grid(shape, block) if stored == (shape[0], shape[2], 1) else stored
        if stored == (wanted := _grid(shape, block)):
            return Fit(scale._replace(shape=wanted), block)
        if stored in _spellings(wanted) or (block == _COLUMNS and stored == shape[1:]):
            usual = declaration.reshapes_scales
            return Fit(scale._replace(shape=wanted), block, None if usual else "reshaped")
    elif declared and scale.size == 1:
        return Fit(scale._replace(shape=(1,) * len(shape)), None)
    elif not declared and len(shape) > 1:
        if (block := declaration.likely_block) and _grid(shape, block) == stored:
            return Fit(scale, block)
        if _may_be_ragged_pair(shape, stored):
            return None
    found = _spelled_out(shape, stored) or (None if declared else _dividing(shape, stored))
    if scale.size == 1:
        found = None
    elif not found:
        return None
    fitted = Fit(scale._replace(shape=_grid(shape, found)), found)
    if not declared:
        return fitted
    return fitted._replace(departure="reshaped" if len(shape) == 2 else "special")


def _grid(shape: Shape, block: Shape | None) -> Shape:
    sizes = (-1,) * len(shape) if block is None else (1,) * (len(shape) - len(block)) + block
    return tuple(1 if b == -1 else -(-n // b) for n, b in zip(shape, sizes, strict=True))


def _spellings(grid: Shape) -> list[Shape]:
    """The shapes under which tools store a grid of scales, with axes of one added or dropped."""
    found = [(*grid, 1), *([grid[:-1]] if grid[-1:] == (1,) else [])]
    return [*found, (grid[0], 1, grid[1], 1)] if len(grid) == 2 else found


def _spelled_out(shape: Shape, stored: Shape) -> Shape | None:
    """The block of a scale whose own axes say what it covers."""
    if len(shape) == 2 and stored[1::2] == (1, 1) and len(stored) == 4:
        stored = stored[::2]  # ModelOpt's blocks
    elif len(shape) == 2 and len(stored) == 3 and stored[::2] == (shape[0], 1):
        stored = stored[:2]  # groups along a row
    elif len(shape) > 1 and stored == shape[:1]:
        stored = (*stored, *[1] * (len(shape) - 1))  # one for each row, or each expert
    elif len(shape) == 3 and stored == (shape[0], 2, 1):
        pass  # one for each expert's gate, and one for its up
    elif len(stored) != len(shape) or any(
        s not in (1, n) for s, n in zip(stored, shape, strict=True)
    ):
        return None
    if any(not s or n % s for s, n in zip(stored, shape, strict=True)):
        return None
    return tuple(-1 if s == 1 else n // s for s, n in zip(stored, shape, strict=True))


def _may_be_ragged_pair(shape: Shape, stored: Shape) -> bool:
    """Whether an expert's two scales could be those of unequal blocks, as well as of its halves."""
    return (
        stored == (shape[0], 2, 1)
        and len(shape) == 3
        and not shape[1] % 2
        and any(_grid(shape, block) == stored and shape[1] % block[0] for block in _USUAL_BLOCKS)
    )


def _dividing(shape: Shape, stored: Shape) -> Shape | None:
    """The one usual block that gives this grid, unless equal parts would give it too."""
    if len(shape) < 2 or len(stored) != len(shape):
        return None
    fitting = [block for block in _USUAL_BLOCKS if _grid(shape, block) == stored]
    if len(fitting) != 1:
        return None
    axes = zip(shape[-2:], stored[-2:], fitting[0], strict=True)
    return (
        None if any(n % b and count > 1 and not n % count for n, count, b in axes) else fitting[0]
    )


def _in_slabs(weight: FileTensor, scale: FileTensor, block: Shape, source: Source) -> Fit | None:
    """A fused q/k/v whose slab for each key head was quantized alone, as in MiMo.

    Blocks then start again in each slab. They are split until one size of block suits all rows.
    """
    count, height = source.count("num_key_value_heads") or 1, block[0]
    if not weight.module.endswith("qkv_proj") or len(weight.shape) != 2 or count == 1:
        return None
    (rows, rest), whole = divmod(weight.shape[0], count), _grid(weight.shape, block)
    each = -(-rows // height)
    if rest or not rows % height or scale.shape != (count * each, whole[1]):
        return None
    if scale.shape == whole and not (source.model_type or "").startswith("mimo"):
        return None
    step = math.gcd(rows, height)
    picked = (slab * each + row // height for slab in range(count) for row in range(0, rows, step))
    return Fit(scale.with_rows(tuple(picked)), (step, block[1]), "special")
