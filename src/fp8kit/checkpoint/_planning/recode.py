"""Producers that keep a stored layer's values: with the same codes, or as FP8 in blocks."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.checkpoint._dialects.declaration import BLOCK
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._files import RawArray, numbers
from fp8kit.checkpoint._files.tiles import WeightTile, Window, tiles
from fp8kit.checkpoint._plan import LayerPlan, Produced
from fp8kit.checkpoint._writing.steps import BadValuesError

# What MXFP4 becomes for cards without FP4.
FP8_BLOCKS = Scheme("e4m3fn", BLOCK, scale_format="e8m0fnu")


@dataclass(frozen=True)
class Copy:
    """The same codes and scales. Scales widen to float32 if the layer's scheme asks for that.

    Attributes:
        in_tiles: Whether to bound memory. If not, a tensor of any rank is read as one piece.
    """

    stored: Layer
    in_tiles: bool = False
    name = "copy"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        stored = self.stored
        exact = stored.multiplier(stored.tensor_scale) if stored.tensor_scale else None
        factor = np.array(stored.factor, np.float32) if stored.tensor_scale else None

        def piece(codes: RawArray, scales: RawArray, corner: tuple[int, int]) -> Produced:
            if scale_type(layer.scheme) != scale_type(stored.scheme):
                scales = numbers.widen(scales, stored.scale.element, purpose="wide_scale")
            weight = ScaledArray._unchecked(codes, scales, layer.scheme, factor)
            return Produced(weight, corner, tensor_scale=exact)

        def whole() -> Produced:
            codes, scales = (x.read().reshape(x.shape) for x in (stored.weight, stored.scale))
            return piece(codes, scales, (0, 0))

        def copy(tile: WeightTile) -> Produced:
            codes, scales = (
                tile.data.read(stored.weight, "data"),
                tile.scale.read(stored.scale, "scale"),
            )
            return piece(codes, scales, tile.corner(layer.weight.shape[1]))

        if not self.in_tiles:
            return iter([whole])
        return (functools.partial(copy, tile) for tile in tiles(layer.weight.shape, layer.scheme))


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
