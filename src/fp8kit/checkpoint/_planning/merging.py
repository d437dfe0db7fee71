"""Producers for weights that have an adapter merged into them."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fp8kit._backends.protocol import Random
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, scale_type, tensor_divisor
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers
from fp8kit.checkpoint._files.tiles import Window
from fp8kit.checkpoint._plan import LayerPlan, Plan, Produced, Producer
from fp8kit.checkpoint._planning.computed import Floats
from fp8kit.checkpoint._planning.nearest import (
    RoundToNearest,
    largest_in,
    scale_for,
    tensor_scale_for,
)
from fp8kit.checkpoint._writing.steps import survival


@dataclass(frozen=True)
class Stochastic:
    """Rounds merged values up or down at random, under the scales that they had before.

    An update is mostly far smaller than the step between codes, so rounding to nearest would return
    to the old code. This keeps it on average, and changes few codes. The seed is the weight's name.

    Attributes:
        unmerged: The same layer without the adapter.
    """

    unmerged: LayerPlan
    name = "stochastic"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        is_shared = layer.scheme.block is None or layer.scheme.tensor_scale
        amax = max(map(largest_in, layer.peers if is_shared else [layer.weight]))
        calls = self.unmerged.values.produce(self.unmerged)
        return (functools.partial(_round_again, layer, call, amax) for call in calls)


def _round_again(layer: LayerPlan, call: Callable[[], Produced], amax: float) -> Produced:
    old = call()
    merged, scheme = _values_under(old, layer.weight, "merged"), _scheme_of(old)
    words, factor, exact_factor = merged.view(np.uint32), _factor_of(old), old.tensor_scale
    # A scale stays unless values outgrow it by half a step, which is as far as rounding moves them.
    format = scheme.format
    limit = format.max + 2.0 ** (int(np.log2(format.max)) - format.mantissa_bits - 1)
    is_outgrown = (
        scheme.tensor_scale and amax > limit / format.max * tensor_divisor(scheme) * factor
    )
    if is_outgrown:
        factor, exact_factor = tensor_scale_for(scheme, amax), None
    if layer.scheme.block is None:
        fresh, largest = scale_for(layer, amax), np.array(amax)
    else:
        fresh = numbers.quantize(words, "float32", scheme, factor=factor)[1]
        largest = _block_maxima(merged, scheme)
    room = limit * factor * numbers.floats(old.weight.scale, scale_type(scheme).element)
    scales = fresh if is_outgrown else np.where(largest > room, fresh, old.weight.scale)

    row, column = old.corner
    random = Random(zlib.crc32(layer.weight.name.encode()), row * layer.weight.shape[1] + column)
    sums = np.zeros(2)
    codes = numbers.quantize(words, "float32", scheme, scales, factor, sums, random)[0]
    # Dividing by a scale is not exact, and must not move a value that the adapter leaves alone.
    is_same = _dequantized(old.weight.data, scales, scheme, factor) == merged
    codes = np.where(is_same, old.weight.data, codes)
    whole = np.array(factor, np.float32) if scheme.tensor_scale else None
    piece = ScaledArray._unchecked(codes, scales, layer.scheme, whole)
    return Produced(piece, old.corner, (float(sums[0]), float(sums[1])), exact_factor)


def _block_maxima(values: Floats, scheme: Scheme) -> Floats:
    maxima = np.abs(values)
    for axis, step in enumerate(geometry.block_shape(scheme, values.shape)):
        if step > 1:
            maxima = np.maximum.reduceat(maxima, np.arange(0, values.shape[axis], step), axis)
    return maxima


@dataclass(frozen=True)
class Measured:
    """Another producer, with the share of an update that survives its rounding."""

    inner: Producer
    before: FileTensor
    update: FileTensor

    @property
    def name(self) -> str:
        return self.inner.name

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        return (functools.partial(self._measure, call) for call in self.inner.produce(layer))

    def _measure(self, call: Callable[[], Produced]) -> Produced:
        piece = call()
        before = _values_under(piece, self.before, "before")
        update = _values_under(piece, self.update, "update")
        codes, scales = piece.weight.data, piece.weight.scale
        after = _dequantized(codes, scales, _scheme_of(piece), _factor_of(piece))
        return piece._replace(survival=survival(before, after, update))


def is_nearest(layer: LayerPlan) -> bool:
    """Whether a layer is rounded afresh to nearest, which calibration can improve on."""
    values = layer.values
    return type(values.inner if isinstance(values, Measured) else values) is RoundToNearest


def instead_of_nearest(plan: Plan, values: Producer) -> Plan:
    """A plan whose layers of that kind come from another producer."""

    def changed(layer: LayerPlan) -> LayerPlan:
        if not is_nearest(layer):
            return layer
        old = layer.values
        new = dataclasses.replace(old, inner=values) if isinstance(old, Measured) else values
        return layer._replace(values=new)

    return plan.with_layers(changed)


def _values_under(piece: Produced, tensor: FileTensor, purpose: str) -> Floats:
    """The part of a float32 tensor that a piece covers, in scratch memory."""
    window = Window.at(*piece.corner, piece.weight.data, tensor.shape[1])
    return window.read(tensor, purpose).view(np.float32)


def _scheme_of(piece: Produced) -> Scheme:
    """A piece under one scale may be one long row, whatever the shape of its block."""
    weight = piece.weight
    is_one_block = weight.scale.size == 1
    return (
        dataclasses.replace(weight.scheme, block=weight.data.shape)
        if is_one_block
        else weight.scheme
    )


def _factor_of(piece: Produced) -> float:
    whole = piece.weight.tensor_scale
    return 1.0 if whole is None else float(whole)


def _dequantized(codes: RawArray, scales: RawArray, scheme: Scheme, factor: float) -> Floats:
    return numbers.dequantize(codes, scales, scheme, "float32", factor).view(np.float32)
