"""Quantized tensors that a plan can hold only as wide ones, with the same values."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import FileTensor
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._planning.computed import Dequantized, Floats, as_tensor


def with_wide_tables(parsed: ParsedCheckpoint) -> ParsedCheckpoint:
    """Embeddings and routers, whose scales loaders drop, in bfloat16 where that is exact."""
    has_experts = any("expert" in name for name in parsed.source.tensors)
    roles = ("embedding", "router") if has_experts else ("embedding",)
    wide = {
        name: as_tensor(Dequantized(layer), layer.weight, "bfloat16")
        for name, layer in parsed.layers.items()
        if structure.role_of(layer.weight, parsed.source) in roles
        if layer.kind in ("mxfp4", "mxfp8") or (layer.kind == "nvfp4" and layer.factor == 1)
    }
    return _replacing(parsed, set(wide), wide)


def with_wide_stacks(parsed: ParsedCheckpoint) -> ParsedCheckpoint:
    """The stacks of experts that the model cannot take as separate matrices, in float32."""
    known, wide, gone = architecture_of(parsed.source), {}, set()
    for stack in parsed.stacks:
        first = stack.experts[0][0]
        if not (known and known.own.place(first.name)):
            experts = [[parsed.layers[matrix.name] for matrix in each] for each in stack.experts]
            like = first._replace(name=stack.name, shape=stack.shape)
            wide[stack.name] = as_tensor(_Stacked(experts, stack.transposed, stack.shape[1]), like)
            gone |= {matrix.name for each in stack.experts for matrix in each}
    return _replacing(parsed, gone, wide)


def _replacing(
    parsed: ParsedCheckpoint, gone: set[str], wide: dict[str, FileTensor]
) -> ParsedCheckpoint:
    layers = {name: layer for name, layer in parsed.layers.items() if name not in gone}
    stacks = [stack for stack in parsed.stacks if stack.name not in wide]
    return dataclasses.replace(parsed, layers=layers, plain=parsed.plain | wide, stacks=stacks)


@dataclass(frozen=True)
class _Stacked:
    """The values of a stack, in which each expert has `height` rows."""

    experts: list[list[Layer]]
    transposed: bool
    height: int

    def rows(self, first: int, count: int) -> Floats:
        start, skipped = divmod(first, self.height)
        touched = self.experts[start : -(-(first + count) // self.height)]
        return np.concatenate([self._expert(each) for each in touched])[skipped : skipped + count]

    def _expert(self, layers: list[Layer]) -> Floats:
        values = np.concatenate([Dequantized(x).rows(0, x.weight.shape[0]) for x in layers])
        return np.ascontiguousarray(values.T) if self.transposed else values
