"""A checkpoint whose stacked experts, quantized or not, are seen as one layer for each matrix."""

import dataclasses

from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.packed import packed_weights
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._dialects.registry import declaration_of
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.experts import unstack


def parse_unstacked(source: Source, method: str | None = "any") -> ParsedCheckpoint:
    """Parse a checkpoint, require its values, and take its stacks of experts apart.

    `method` is as for `unstack`, and applies to the wide stacks.
    """
    architecture_of(source)  # while all tensors are at hand
    if any(packed_weights(source, declaration_of(source))):
        return parse(source).require_model()  # which takes apart those stacks that it can
    # A stack in FP8 is paired with its scale first, and taken apart afterwards.
    fp8 = {name: t for name, t in source.tensors.items() if isinstance(t.element, Format)}
    wide = {name: t for name, t in source.tensors.items() if name not in fp8}
    wide = unstack(dataclasses.replace(source, tensors=wide), method).tensors
    parsed = parse(dataclasses.replace(source, tensors=wide | fp8)).require_values()
    for name, stack in fp8.items():
        parts = unstack(dataclasses.replace(source, tensors={name: stack})).tensors
        if any(part in parsed.source.tensors for part in parts):
            continue
        if layer := parsed.layers.pop(name, None):
            parsed.layers |= {part.name: _layer_of(part, layer) for part in parts.values()}
        elif parsed.plain.pop(name, None):
            parsed.plain |= parts
    return parsed


def _layer_of(part: FileTensor, stack: Layer) -> Layer:
    """If the part starts inside a block, each of its rows gets a copy of that block's scales."""
    scheme, (_, rows, columns), scale_rows = stack.scheme, stack.weight.shape, stack.scale.shape[1]
    expert, start = divmod((part.offset - stack.weight.offset) // columns, rows)
    experts, height, width = geometry.block_shape(scheme, stack.weight.shape)
    step = 1 if start % height and scale_rows > 1 else height
    if scheme.block is not None:
        block = scheme.block[-2:] if step == height else (1, width)
        scheme = dataclasses.replace(scheme, block=block)
    first = expert // experts * scale_rows
    picked = tuple(first + row // height for row in range(start, start + part.shape[0], step))
    return stack._replace(weight=part, scale=stack.scale.with_rows(picked), scheme=scheme)
