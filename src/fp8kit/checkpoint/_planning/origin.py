"""What `quantize` starts from: a model seen as wide, even if it is quantized or has an adapter."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._checks.values import require_finite_scales
from fp8kit.checkpoint._dialects.experts import parse_unstacked
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._dialects.registry import MODEL_CONFIG_KEYS
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, Source, load
from fp8kit.checkpoint._model.dtype import loaded_dtype
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._planning.adapter import Adapter
from fp8kit.checkpoint._planning.computed import (
    Dequantized,
    Difference,
    Sum,
    Values,
    Wide,
    as_tensor,
)
from fp8kit.checkpoint._planning.from_checkpoint import linear_layers
from fp8kit.checkpoint._results import CheckpointError, Finding, faults_in
from fp8kit.checkpoint._writing import gate

# The state of delayed scaling, in a model that was saved in training. No loader has a use for it.
_AMAX_HISTORY = ".amax_history"


class Origin(NamedTuple):
    """Where the values of a wide model come from, if they are not simply in its files.

    Attributes:
        parsed: The source, if it is quantized.
        stored: Its quantized layers, by the names of their weights.
        before: The values of the tensors that are quantized, replaced or updated, without updates.
        findings: Doubts about the source.
        is_rescaled: Whether factors have moved between its tensors.
    """

    parsed: ParsedCheckpoint | None = None
    stored: Mapping[str, Layer] = {}
    before: Mapping[str, Values] = {}
    adapter: Adapter = Adapter()
    findings: tuple[Finding, ...] = ()
    is_rescaled: bool = False

    def values(self, name: str) -> Values:
        update = self.adapter.updates.get(name)
        return Sum(self.before[name], update) if update else self.before[name]

    def exact(self, tensor: FileTensor) -> FileTensor:
        """A tensor of the model, before it is rounded to the model's type."""
        return as_tensor(self.values(tensor.name), tensor) if tensor.name in self.before else tensor

    def unmerged(self, tensor: FileTensor) -> FileTensor:
        """The same without the adapter's update."""
        values = self.before.get(tensor.name)
        return as_tensor(values, tensor) if values else tensor


def load_original(
    location: PathLike | Location | Source, remedy: str, rehearse: bool = False
) -> Source:
    """A model that is not quantized yet, with one matrix for each expert."""
    return load_origin(location, remedy, rehearse)[0]


def load_origin(
    location: PathLike | Location | Source,
    remedy: str | None,
    rehearse: bool = False,
    adapter: PathLike | None = None,
) -> tuple[Source, Origin]:
    """A wide model, with a matrix for each expert. With a `remedy`, a quantized one is refused."""
    model = location if isinstance(location, Source) else load(location)
    if (parsed := parse(model)).is_quantized and remedy:
        raise CheckpointError(f"{model.path} is already quantized ({parsed.dialect}): {remedy}")
    gate.inspect_source(parsed, rehearse)
    model, origin = _widened(model) if parsed.is_quantized else (model, Origin())
    weights = {name: t for name, t in model.tensors.items() if not name.endswith(_AMAX_HISTORY)}
    model = unstack(dataclasses.replace(model, tensors=weights))
    return (model, origin) if adapter is None else _merged(model, origin, adapter)


def _widened(source: Source) -> tuple[Source, Origin]:
    parsed = parse_unstacked(source, method=None)
    findings = require_finite_scales(parsed)
    if faults := faults_in(findings):
        raise CheckpointError(f"{source.path} is damaged: {faults[0].tensor}: {faults[0].cause}")
    for name, layer in parsed.layers.items():
        if len(layer.weight.shape) != 2:
            raise CheckpointError(
                f"{name} is quantized and has the shape {list(layer.weight.shape)}, but `quantize` "
                "reads and writes only the scales of matrices: run `fp8kit dequantize` first"
            )
    before: dict[str, Values] = {name: Dequantized(x) for name, x in parsed.layers.items()}
    before |= {tensor.name: Wide(tensor) for tensor in parsed.unscaled}
    dtype = loaded_dtype(source, parsed.plain)
    dtype = dtype if dtype in FLOATS else "bfloat16"
    tensors = {
        name: as_tensor(before[name], tensor, dtype) if name in before else tensor
        for name, tensor in parsed.weights.items()
    }
    config = source.config and {
        k: v for k, v in source.config.items() if k not in MODEL_CONFIG_KEYS
    }
    model = dataclasses.replace(parsed.source, tensors=tensors, config=config)
    return model, Origin(parsed, linear_layers(parsed), before, findings=tuple(findings))


def _merged(model: Source, origin: Origin, folder: PathLike) -> tuple[Source, Origin]:
    adapter = _with_copies_as_updates(Adapter.read(folder, model), origin)
    before = {name: Wide(model.tensors[name]) for name in adapter.updates} | dict(origin.before)
    before |= {name: Wide(tensor) for name, tensor in adapter.replacements.items()}
    origin = origin._replace(before=before, adapter=adapter)
    tensors = {
        name: as_tensor(origin.values(name), t, t.element) if adapter.changes(name) else t
        for name, t in model.tensors.items()
    }
    return dataclasses.replace(model, tensors=tensors, stamps=model.stamps | adapter.stamps), origin


def _with_copies_as_updates(adapter: Adapter, origin: Origin) -> Adapter:
    """A copy that has moved little from a quantized layer would round back to the old codes."""
    updates, replacements = dict(adapter.updates), dict(adapter.replacements)
    for name in (name for name in adapter.replacements if name in origin.stored):
        change = Difference(Wide(replacements[name]), origin.before[name])
        if _is_mostly_within_a_step(change, origin.stored[name]):
            updates[name] = Sum(change, updates[name]) if name in updates else change
            del replacements[name]
    return adapter._replace(updates=updates, replacements=replacements)


def _is_mostly_within_a_step(change: Difference, layer: Layer) -> bool:
    """Judged by some rows from all over the layer. Larger changes survive rounding to nearest."""
    height, step = layer.weight.shape[0], 2.0 ** -(layer.scheme.format.mantissa_bits + 1)
    rows = range(0, height, max(1, height // 64))
    is_small = [abs(change.rows(row, 1)) <= step * abs(change.weight.rows(row, 1)) for row in rows]
    return bool(np.mean(is_small) > 0.5)
