"""The plan that a checkpoint follows, whatever wrote it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.checkpoint._checks.values import require_finite_scales
from fp8kit.checkpoint._dialects.experts import parse_unstacked
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._files import Location, PathLike, load, numbers
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan, Produced
from fp8kit.checkpoint._results import CheckpointError


def read_plan(location: PathLike | Location, activations: bool) -> tuple[Plan, int]:
    """A checkpoint's plan, once its scales are checked, and the bytes of all its tensors.

    Without `activations`, the plan leaves inputs and the cache wide, whatever is declared.
    """
    parsed = parse_unstacked(load(location))
    require_finite_scales(parsed)
    stored = parsed.layers | {tensor.name: Layer.unscaled(tensor) for tensor in parsed.unscaled}
    layers = {
        name: LayerPlan(
            layer.weight,
            unpacked_scheme(layer.scheme),
            _checked_inputs(layer) if activations else None,
            _Stored(layer),
            packed=layer.scheme.packed,
            transposed=layer.transposed,
        )
        for name, layer in stored.items()
    }
    tensors = parsed.plain | {name: layer.weight for name, layer in layers.items()}
    cache = parsed.keys_and_values if activations else {}
    size = sum(tensor.nbytes for tensor in parsed.stored.values())
    return Plan(dataclasses.replace(parsed.source, tensors=tensors), layers, cache=cache), size


def _checked_inputs(layer: Layer) -> InputRule | None:
    name, remedy = layer.weight.name, "leave its activations unquantized"
    if isinstance(layer.input_scheme, str):
        raise CheckpointError(f"{name} is declared with {layer.input_scheme}: {remedy}")
    if layer.activations == "static":
        scale = layer.input_scale
        values = numbers.floats(scale.read(), scale.element) if scale else np.empty(0)
        if not (values.size and np.isfinite(values).all() and values.min() > 0):
            raise CheckpointError(
                f"{name} is declared with static activations, and has no positive, finite input "
                f"scale: {remedy}"
            )
    return layer.input_rule()


class _Stored(NamedTuple):
    """The producer that reads a tensor's codes and scales whole."""

    stored: Layer
    name: str = "stored"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        stored = self.stored
        codes, scales = (x.read().reshape(x.shape) for x in (stored.weight, stored.scale))
        whole = np.array(stored.factor, np.float32) if stored.tensor_scale else None
        yield lambda: Produced(ScaledArray._unchecked(codes, scales, layer.scheme, whole))
