"""The plan that a checkpoint follows, whatever wrote it."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.checkpoint._checks.values import require_finite_scales
from fp8kit.checkpoint._dialects.experts import parse_unstacked
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, load, numbers
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan
from fp8kit.checkpoint._planning.computed import Wide, as_tensor
from fp8kit.checkpoint._planning.recode import Copy
from fp8kit.checkpoint._planning.widening import with_wide_stacks
from fp8kit.checkpoint._results import CheckpointError


def read_plan(location: PathLike | Location, activations: bool) -> tuple[Plan, int]:
    """A checkpoint's plan, once its scales are checked, and the bytes of all its tensors.

    Without `activations`, the plan leaves inputs and the cache wide, whatever is declared.
    """
    parsed = parse_unstacked(load(location))
    require_finite_scales(parsed)
    parsed = with_wide_stacks(parsed)
    stored = parsed.layers | {tensor.name: Layer.unscaled(tensor) for tensor in parsed.unscaled}
    plan = plan_of(parsed, stored, parsed.keys_and_values if activations else {})
    if activations:
        plan = plan.with_layers(lambda x: x._replace(inputs=_checked_inputs(stored[x.weight.name])))
    return plan, sum(tensor.nbytes for tensor in parsed.stored.values())


def plan_of(
    parsed: ParsedCheckpoint, stored: Mapping[str, Layer], cache: Mapping[str, FileTensor]
) -> Plan:
    """The plan that has these layers as they are stored, with their inputs left wide.

    Any other FP8 tensor becomes bfloat16, which holds every value of every stored format.
    """
    others = (tensor for tensor in parsed.unscaled if tensor.name not in stored)
    tensors = parsed.weights | {t.name: as_tensor(Wide(t), t, "bfloat16") for t in others}
    layers = {name: stored_layer(layer) for name, layer in stored.items()}
    return Plan(dataclasses.replace(parsed.source, tensors=tensors), layers, cache=cache)


def stored_layer(layer: Layer) -> LayerPlan:
    """The plan that keeps a layer's codes and scales, and leaves its input wide."""
    scheme, packed = unpacked_scheme(layer.scheme), layer.scheme.packed
    return LayerPlan(layer.weight, scheme, None, Copy(layer), (), packed, layer.transposed)


def linear_layers(parsed: ParsedCheckpoint) -> dict[str, Layer]:
    """The scaled layers, and the Linear layers in FP8 whose scale is 1."""
    linear = (t for t in parsed.unscaled if structure.role_of(t, parsed.source) == "linear")
    return parsed.layers | {tensor.name: Layer.unscaled(tensor) for tensor in linear}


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
