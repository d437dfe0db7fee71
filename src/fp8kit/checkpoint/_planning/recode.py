"""Producers that keep a packed layer's values: in another layout, or as FP8 in blocks."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import BLOCK
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._files import numbers
from fp8kit.checkpoint._files.tiles import WeightTile, Window, tiles
from fp8kit.checkpoint._plan import LayerPlan, Produced
from fp8kit.checkpoint._writing.steps import BadValuesError

# What MXFP4 becomes for cards without FP4.
FP8_BLOCKS = Scheme("e4m3fn", BLOCK, scale_format="e8m0fnu")


@dataclass(frozen=True)
class Copy:
    """The same codes and scales."""

    stored: Layer
    name = "copy"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        stored = self.stored
        whole = stored.multiplier(stored.tensor_scale) if stored.tensor_scale else None

        def copy(tile: WeightTile) -> Produced:
            arrays = tile.data.read(stored.weight, "data"), tile.scale.read(stored.scale, "scale")
            corner = divmod(
                tile.data.rows.start * tile.data.width + tile.data.columns.start,
                stored.weight.shape[1],
            )
            piece = ScaledArray._unchecked(*arrays, layer.scheme)
            return Produced(piece, corner, tensor_scale=whole)

        return (functools.partial(copy, tile) for tile in tiles(stored.weight.shape, layer.scheme))


@dataclass(frozen=True)
class Expand:
    """MXFP4 as FP8 with float32 scales that are powers of two. It raises unless that is exact."""

    stored: Layer
    name = "expand"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        rows = range(layer.weight.shape[0])
        bands = (rows[top : top + BLOCK[0]] for top in rows[:: BLOCK[0]])
        return (functools.partial(self._expand, band, layer.scheme) for band in bands)

    def _expand(self, rows: range, scheme: Scheme) -> Produced:
        weight, scale = self.stored.weight, self.stored.scale
        codes = Window(rows, range(weight.shape[1]), weight.shape[1]).read(weight, "data")
        scales = Window(rows, range(scale.shape[1]), scale.shape[1]).read(scale, "scale")
        values = numbers.dequantize(codes, scales, self.stored.scheme, "float32").copy()
        codes, scales = numbers.quantize(values, "float32", FP8_BLOCKS)
        if not np.array_equal(numbers.dequantize(codes, scales, FP8_BLOCKS, "float32"), values):
            raise BadValuesError(
                f"{weight.name} has a block of {BLOCK[0]}x{BLOCK[1]} whose scales lie too far "
                "apart for FP8 to hold its values: "
                "use `fp8kit dequantize` and then `fp8kit quantize`"
            )
        wide = numbers.widen(scales, scale.element).copy()
        return Produced(ScaledArray._unchecked(codes, wide, scheme), (rows.start, 0))
