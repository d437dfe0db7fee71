"""The quantized forms of a model that are compared, as `fp8kit quantize` would write them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._dialects.registry import writers
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._writing.assignment import AssignedLayer, Choice, Wishes, assign
from fp8kit.checkpoint._writing.choosing import Planned, allowed_choices, best_plan
from fp8kit.checkpoint._writing.nearest import chosen_scheme, shared_scales
from fp8kit.torch._activations import Activations
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.file_linear import linear
from fp8kit.torch._model.linear import FrozenLinear


class Original(NamedTuple):
    """A float32 model, with its linear layers by their names in the checkpoint."""

    source: Source
    model: Any
    layers: Mapping[str, Any]

    def logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits


class Rule(NamedTuple):
    """How one layer is quantized. Its weights are made on demand, so idle ones take no memory."""

    weights: Callable[[], ScaledArray]
    activations: Activations | None


class Variant(NamedTuple):
    """`choice` is how `fp8kit quantize` writes it, and `obstacle` why it cannot."""

    logits: Callable[[Tensor], Tensor]
    rules: Mapping[str, Rule]
    size: int
    choice: Choice | None = None
    obstacle: str | None = None
    units: Mapping[str, str] = {}  # one name for all layers that must be kept together


def planned(
    original: Original, scheme: str, format: Format, weights_only: bool, skip: Sequence[str] = ()
) -> Variant:
    """Simulate `quantize`, using the first dialect that passes the loader checks, if any does."""
    source, dialects = original.source, writers(one_file=False)
    first, *others = allowed_choices(dialects, scheme, "none" if weights_only else "dynamic")
    assignment, review = best_plan(source, Planned.of(assign(source, first, Wishes(skip))), others)
    faults = (f for f in review.findings if f.severity == "fault" and f.code != "unsupported-model")
    obstacle = next((fault.cause for fault in faults), None)

    layers = {layer.weight.module: layer for layer in assignment.layers.values()}
    for name in layers:
        if name not in original.layers:
            raise ValueError(f"cannot quantize {name}: {obstacle or 'it is no linear layer'}")
    weights_only = assignment.choice.activations == "none"
    rules = {name: _rule(original, layer, format, weights_only) for name, layer in layers.items()}

    if format != (usual := scheme_of(scheme).format):
        obstacle = f"loaders take only {usual}"

    def logits(ids: Tensor) -> Tensor:
        with _following(original, rules):
            return original.logits(ids)

    units = {name: layer.unit for name, layer in layers.items()}
    size = sum(tensor.nbytes for tensor in assignment.tensors)
    return Variant(logits, rules, size, assignment.choice, obstacle, units)


def stored(original: Original, source: Source, model: Any, layers: Mapping[str, Any]) -> Variant:
    """The variant that an existing FP8 checkpoint is, given the model loaded from it."""
    rules = {
        name: Rule(functools.partial(getattr, layer, "scaled"), layer.activations)
        for name, layer in layers.items()
        if hasattr(layer, "scaled")
    }
    if not rules:
        raise ValueError(f"{source.path} has no FP8 layer to measure")
    ours, theirs = (
        {
            name: layer.weight.shape
            for name, layer in {**found, "the embedding": each.get_input_embeddings()}.items()
        }
        for found, each in ((original.layers, original.model), (layers, model))
    )
    if different := ours.items() ^ theirs.items():
        raise ValueError(
            f"{source.path} is not made from {original.source.path}: "
            f"they differ in {min(different)[0]}"
        )
    size = sum(tensor.nbytes for tensor in source.tensors.values())
    return Variant(Original(source, model, layers).logits, rules, size)


def in_bfloat16(source: Source) -> Variant:
    """The original in bfloat16. Linear layers sum in float32, as bfloat16's own kernels do."""
    with explained(source):
        model, layers = build(source, torch.bfloat16, on_disk=True)
    for layer in (module for module in model.modules() if type(module) is nn.Linear):
        vars(layer)["forward"] = functools.partial(linear, weight=layer.weight, bias=layer.bias)
    size = 2 * sum(tensor.size for tensor in source.tensors.values())
    return Variant(Original(source, model, layers).logits, {}, size)


def far_from(original: Original, rules: Mapping[str, Rule]) -> list[str]:
    """The layers whose weights differ from the original's by more than rounding explains."""

    def is_near(weight: Tensor, scaled: ScaledArray) -> bool:
        error = (dequantize(scaled) - weight).norm()
        return bool(error <= scaled.scheme.format.eps * weight.norm())

    return [
        n for n, rule in rules.items() if not is_near(original.layers[n].weight, rule.weights())
    ]


def _rule(original: Original, layer: AssignedLayer, format: Format, weights_only: bool) -> Rule:
    def weight(module: str) -> Tensor:
        return cast(Tensor, original.layers[module].weight.detach())

    usual = dataclasses.replace(layer.scheme, format=format)
    scheme = chosen_scheme(usual, None)
    shared = shared_scales(layer, scheme, lambda name: float(weight(name).abs().max()))
    weights: Callable[[], ScaledArray] = functools.partial(
        quantize, weight(layer.weight.module), scheme, **shared
    )
    if scheme.scale_rule == "search":  # too slow to repeat for every window of text
        weights = functools.cache(weights)
    return Rule(weights, None if weights_only else Activations.beside(usual))


@contextlib.contextmanager
def _following(original: Original, rules: Mapping[str, Rule]) -> Iterator[None]:
    """Have the original's layers follow these rules, for the length of the block.

    Some models compute with a layer's weight and never call the layer, so both are replaced.
    """
    try:
        for name, rule in rules.items():
            layer = original.layers[name]
            frozen = FrozenLinear(rule.weights(), layer.bias, rule.activations, layer.weight.dtype)
            vars(layer).update(forward=frozen.forward, weight=frozen.weight)
        yield
    finally:
        for name, attribute in itertools.product(rules, ("forward", "weight")):
            vars(original.layers[name]).pop(attribute, None)
