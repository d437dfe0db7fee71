"""The quantized forms of a model that are compared, as `fp8kit quantize` would write them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8kit._ops.matmul import matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._spec.format import Format
from fp8kit.checkpoint._quantize import FORMAT, Choice, make_plan
from fp8kit.checkpoint._source import Source
from fp8kit.checkpoint._steps import Quantize
from fp8kit.torch._activations import Activations


class Original(NamedTuple):
    """A float32 model, with its linear layers by their names in the checkpoint."""

    source: Source
    model: Any
    layers: Mapping[str, nn.Linear]

    def logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits


class Rule(NamedTuple):
    """How one layer is quantized. Its weights are made on demand, so a variant takes no memory."""

    weights: Callable[[], ScaledArray]
    activations: Activations | None

    def forward(self, bias: Tensor | None, x: Tensor) -> Tensor:
        inputs = self.activations.quantize(x) if self.activations else x
        product: Tensor = matmul(inputs, self.weights().T, bias=bias)
        return product


class Variant(NamedTuple):
    """`choice` is how `fp8kit quantize` writes it, and `obstacle` why it cannot."""

    logits: Callable[[Tensor], Tensor]
    rules: Mapping[str, Rule]
    size: int
    choice: Choice | None = None
    obstacle: str | None = None


def planned(
    original: Original, scheme: str, format: Format, weights_only: bool, skip: Sequence[str] = ()
) -> Variant:
    """In the first dialect that loaders can take, or else in the usual one."""
    found = []
    for dialect in ("compressed-tensors", "fp8"):
        if not (choice := Choice(scheme, dialect, weights_only)).obstacle():
            plan = make_plan(original.source, Path("out"), choice, list(skip))
            faults = [
                each.cause for each in plan.review() if each.severity == "fault" or each.loader
            ]
            found.append((next(iter(faults), None), choice, plan))
    obstacle, choice, plan = min(found, key=lambda each: each[0] is not None)
    if format != FORMAT:
        obstacle = f"loaders take only {FORMAT}"

    steps = (step for shard in plan.shards for step in shard.steps if isinstance(step, Quantize))
    rules = {step.source.module: _rule(original, step, format, weights_only) for step in steps}

    def logits(ids: Tensor) -> Tensor:
        with _following(original, rules):
            return original.logits(ids)

    size = sum(tensor.nbytes for shard in plan.shards for tensor in shard.tensors)
    return Variant(logits, rules, size, choice, obstacle)


def stored(original: Original, source: Source, model: Any, layers: Mapping[str, Any]) -> Variant:
    """An FP8 checkpoint, which has been loaded."""
    rules = {
        name: Rule(functools.partial(getattr, layer, "scaled"), layer.activations)
        for name, layer in layers.items()
        if hasattr(layer, "scaled")
    }
    if not rules:
        raise ValueError(f"{source.path} has no FP8 layer to measure")
    for name, rule in rules.items():
        if (
            name not in original.layers
            or rule.weights().shape != original.layers[name].weight.shape
        ):
            raise ValueError(f"{source.path} is not made from {original.source.path}: see {name}")
    size = sum(tensor.nbytes for tensor in source.tensors.values())
    return Variant(Original(source, model, layers).logits, rules, size)


def _rule(original: Original, step: Quantize, format: Format, weights_only: bool) -> Rule:
    def weight(module: str) -> Tensor:
        if module not in original.layers:
            raise ValueError(f"`fp8kit quantize` would take {module}, which is no linear layer")
        return original.layers[module].weight.detach()

    scheme, scale = dataclasses.replace(step.scheme, format=format), None
    if scheme.block is None:  # layers that loaders fuse share one scale
        amax = max(weight(peer.module).abs().max() for peer in step.peers)
        scale = quantize(amax, scheme).scale.float()
    weights = functools.partial(quantize, weight(step.source.module), scheme, scale=scale)
    return Rule(weights, None if weights_only else Activations.beside(scheme))


@contextlib.contextmanager
def _following(original: Original, rules: Mapping[str, Rule]) -> Iterator[None]:
    for name, rule in rules.items():
        layer = original.layers[name]
        vars(layer)["forward"] = functools.partial(rule.forward, layer.bias)
    try:
        yield
    finally:
        for name in rules:
            vars(original.layers[name]).pop("forward", None)
