"""The plain producer: scales from the weights alone, and each code the nearest."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit._spec.scheme import Scheme, tensor_divisor
from fp8kit.checkpoint._dialects.declaration import CHANNEL, FP4_KINDS, kind_of
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers
from fp8kit.checkpoint._files.tiles import WeightTile, spans, tiles
from fp8kit.checkpoint._plan import LayerPlan, Produced
from fp8kit.checkpoint._planning.mixes import Schemes, split_schemes
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._writing.steps import BadValuesError

Scales = Literal["max", "search"]
# Other data reaches larger values than a static scale was measured on. Room for them costs a float
# nothing but its smallest values.
HEADROOM = 2
NO_SEARCH = "one scale for a whole tensor gains nothing from a search: drop `scales`"


def chosen_scheme(scheme: Scheme, scales: Scales | None) -> Scheme:
    """A layer's scheme, with the rule by which its scales are found. FP4's are searched for."""
    if scales == "max" or not (scales or kind_of(scheme) in FP4_KINDS):
        return scheme
    if scheme.block is None:
        raise CheckpointError(NO_SEARCH)
    return dataclasses.replace(scheme, scale_rule="search")


def require_scales(scales: Scales | None, scheme: Schemes | None) -> None:
    """Raise for a bad choice of `scales`, before anything is fetched."""
    require_choice("scales", scales, (*get_args(Scales), None))
    rest, mix = split_schemes(scheme)
    if "tensor" in (rest, *dict(mix).values()):
        chosen_scheme(Scheme.of("tensor"), scales)


def tensor_scale_for(scheme: Scheme, amax: float) -> float:
    """The tensor scale of a layer that is written, given the largest magnitude among its peers.

    It is rounded up to a power of two. A multiplier and a divisor then mean the same, and every
    value is exact in bfloat16, so that all loaders agree.
    """
    wanted = max(amax / tensor_divisor(scheme), 2.0**-126) if amax else 1.0
    fraction, exponent = math.frexp(wanted)
    return math.ldexp(1, exponent - (fraction == 0.5))


class RoundToNearest:
    """Works tile by tile, so its memory does not depend on the size of a layer."""

    def __init__(self, scales: Scales | None = None, name: str | None = None) -> None:
        self.name, self._scales = name or (f"nearest, {scales}" if scales else "nearest"), scales
        self._maxima: dict[str, float] = {}  # of the weights scanned so far for a shared scale

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        weight, scheme = layer.weight, chosen_scheme(layer.scheme, self._scales)
        scale, factor = None, 1.0
        if scheme.block is None:
            scale = scale_for(layer, self._shared_maximum(layer))
        elif scheme.tensor_scale:
            factor = tensor_scale_for(scheme, self._shared_maximum(layer))
        for tile in tiles(weight.shape, scheme):
            rows, columns, width = tile.data
            long_row = scheme.block == CHANNEL and len(columns) < width
            if long_row and columns.start == 0:  # it is longer than any tile, so it is read twice
                scale = scale_for(layer, _largest(weight, rows.start * width, width))
            yield functools.partial(_quantize, layer, tile, scale, factor)

    def settings(self, layer: LayerPlan) -> dict[str, Any]:
        """The keywords of `fp8kit.quantize` for a layer: its scheme, and any scale it shares.

        It raises if the weight, or one that is fused with it, holds NaN or Inf.
        """
        scheme, amax = chosen_scheme(layer.scheme, self._scales), self._shared_maximum(layer)
        if scheme.tensor_scale:
            return {"scheme": scheme, "tensor_scale": tensor_scale_for(scheme, amax)}
        if scheme.block is None:
            return {"scheme": scheme, "scale": float(quantize(np.float32(amax), scheme).scale)}
        return {"scheme": scheme}

    def _shared_maximum(self, layer: LayerPlan) -> float:
        for peer in layer.peers:
            if peer.name not in self._maxima:
                self._maxima[peer.name] = largest_in(peer)
        return max(self._maxima[peer.name] for peer in layer.peers)


class PowersOfTwo(RoundToNearest):
    """NVFP4 from the float32 values of MXFP4, with block scales that are powers of two.

    That is exact for each block whose scale was at most 2^14 below the largest among the peers.
    Smaller blocks are rounded under the least scale that every kernel keeps.
    """

    def __init__(self) -> None:
        super().__init__(name="powers of two")

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        # The largest power of two that a block's scale can hold is 256, where others reach 448.
        factor = tensor_scale_for(layer.scheme, self._shared_maximum(layer) * 448 / 256)

        def refine(tile: WeightTile) -> Produced:
            words = tile.data.read(layer.weight, "data")
            blocks = np.abs(words.view(np.float32)).reshape(*tile.scale.shape, -1)
            wanted = blocks.max(-1).astype(np.float64) / (layer.scheme.format.max * factor)
            fraction, exponent = np.frexp(wanted)
            exponent = np.maximum(exponent - (fraction == 0.5), -6)
            scales = ((exponent + 7) << 3).astype(np.uint8)  # as e4m3fn
            return _quantize(layer, tile, scales, factor, words)

        return (functools.partial(refine, t) for t in tiles(layer.weight.shape, layer.scheme))


def _quantize(
    layer: LayerPlan,
    tile: WeightTile,
    given: RawArray | None,
    factor: float,
    original: RawArray | None = None,
) -> Produced:
    original = tile.data.read(layer.weight, "data") if original is None else original
    element = layer.weight.element
    sums = np.zeros(2)
    codes, scale = numbers.quantize(original, element, tile.scheme, given, factor, sums)
    squares = float(sums[0]), float(sums[1])
    if not math.isfinite(squares[0]):
        raise not_finite(layer.weight)
    corner = tile.corner(layer.weight.shape[1])
    whole = np.float32(factor) if layer.scheme.tensor_scale else None
    return Produced(
        ScaledArray._unchecked(codes, scale, layer.scheme, whole), corner, squares=squares
    )


def scale_for(layer: LayerPlan, amax: float) -> RawArray:
    """The stored scale of one block of a layer, given its largest magnitude."""
    return numbers.quantize(np.array([[amax]]).view(np.uint64), "float64", layer.scheme)[1]


def largest_in(tensor: FileTensor) -> float:
    """The largest magnitude. It raises on NaN and Inf."""
    return _largest(tensor, 0, tensor.size)


def _largest(tensor: FileTensor, start: int, count: int) -> float:
    found = [numbers.largest(tensor.read(*span), tensor.element) for span in spans(count, start)]
    if not all(map(math.isfinite, found)):
        raise not_finite(tensor)
    return max(found)


def not_finite(tensor: FileTensor) -> BadValuesError:
    """The error for a weight that holds NaN or Inf."""
    return BadValuesError(
        f"{tensor.name} holds NaN or Inf, which no scale can represent: repair the model, or keep "
        f"the layer as it is with {as_keywords({'skip': tensor.module, 'force': True})}"
    )
