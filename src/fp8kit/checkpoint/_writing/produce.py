"""Stores a layer's codes and scales in its dialect's layout, whatever producer they come from."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fp8kit._backends import packing
from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.writer import LayerParts, Writer
from fp8kit.checkpoint._files import FileTensor
from fp8kit.checkpoint._files.tiles import Window
from fp8kit.checkpoint._plan import LayerPlan, Plan, Produced
from fp8kit.checkpoint._writing.pieces import Pieces
from fp8kit.checkpoint._writing.steps import Job, Sink, Step


def steps_for_plan(
    plan: Plan, writer: Writer, special: Mapping[str, Step] = {}
) -> list[tuple[FileTensor, list[Step]]]:
    """The steps for each tensor. Wide ones are copied, unless they have a `special` step."""

    def steps_for(tensor: FileTensor) -> list[Step]:
        if layer := plan.layers.get(tensor.name):
            return _steps_for_layer(layer, writer)
        return [special.get(tensor.name) or Step(tensor, tensor)]

    steps = [(tensor, steps_for(tensor)) for tensor in plan.source.tensors.values()]
    shards = plan.source.shards
    for scale in writer.cache_tensors(plan):  # those that were measured go into the last shard
        placed = scale if scale.path in shards else scale._replace(path=list(shards)[-1])
        steps.append((placed, [Step(scale, scale)]))
    return steps


def _steps_for_layer(layer: LayerPlan, writer: Writer) -> list[Step]:
    """The steps that write all tensors of a layer."""
    parts = writer.parts(layer)
    if len(shape := layer.weight.shape) != 2:  # it has one scale, so any matrix can stand for it
        layer = layer._replace(weight=layer.weight._replace(shape=(1, math.prod(shape))))
    known = [*filter(None, [parts.input_scale]), *parts.markers]
    return [Produce(layer.weight, parts.codes, layer, parts), *(Step(x, x) for x in known)]


@dataclass(frozen=True)
class Produce(Step):
    """Writes what a producer makes of one layer. `result` is the layer's codes."""

    layer: LayerPlan
    parts: LayerParts

    @property
    def is_scanned(self) -> bool:
        """Codes that are copied may hold NaN. A producer that rounds refuses it by itself."""
        return isinstance(self.source.element, Format)

    @property
    def results(self) -> tuple[FileTensor, ...]:
        return self.result, self.parts.scale, *filter(None, [self.parts.tensor_scale])

    def jobs(self, sink: Sink) -> Iterator[Job]:
        calls = self.layer.values.produce(self.layer)
        layer_sink = _LayerSink(self.layer, self.parts, sink)
        return (functools.partial(self._store, layer_sink, call) for call in calls)

    def _store(self, layer_sink: "_LayerSink", call: Callable[[], Produced]) -> int:
        layer_sink.put(piece := call())
        if piece.squares:
            layer_sink.sink.note_error(self.source, *piece.squares)
        if piece.survival:
            layer_sink.sink.note_survival(self.source, *piece.survival)
        return int(piece.weight.data.size) * self.source.nbytes // self.source.size


class _LayerSink:
    """Stores the pieces of one layer in its dialect's layout."""

    def __init__(self, layer: LayerPlan, parts: LayerParts, sink: Sink) -> None:
        self.sink, self._layer, self._parts, self._form = sink, layer, parts, parts.packed
        self._pieces = Pieces(layer.weight, layer.scheme)
        self._grid = geometry.scale_shape(layer.scheme, layer.weight.shape)
        # Swizzled scales are scattered over the whole tensor, so they are written at the end.
        self._scales = (
            np.empty(self._grid, np.uint8) if self._form and self._form.swizzled else None
        )

    def put(self, piece: Produced) -> None:
        weight, (row, column), _, tensor_scale, _ = piece
        parts, form, shape = self._parts, self._form, self._layer.weight.shape
        self._pieces.require_fit(weight, (row, column))
        codes, per_byte = weight.data, 2 if form and self._layer.scheme.format.bits == 4 else 1
        if form and per_byte == 2:
            codes = packing.pack(codes.view(np.uint8))
            codes = packing.swap_nibbles(codes) if form.high_first else codes
        window = Window.at(row, column // per_byte, codes, shape[1] // per_byte)
        self.sink.write_window(parts.codes, window, codes)

        height, width = geometry.block_shape(self._layer.scheme, shape)
        rows, columns, _ = window = Window.at(
            row // height, column // width, weight.scale, self._grid[1]
        )
        if self._scales is None:
            self.sink.write_window(parts.scale, window, weight.scale)
        else:
            self._scales[rows.start : rows.stop, columns.start : columns.stop] = weight.scale.view(
                np.uint8
            )
        if self._pieces.add(weight, (row, column)) and self._scales is not None:
            self.sink.write(parts.scale, packing.swizzle(self._scales), 0)

        if parts.tensor_scale and not (row or column):
            value = weight.tensor_scale if tensor_scale is None else tensor_scale
            assert value is not None, f"{parts.tensor_scale.name} was never produced"
            self.sink.write(parts.tensor_scale, parts.as_stored(float(value)), 0)
