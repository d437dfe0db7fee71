"""The quantized forms of a model that are compared: planned ones, or a stored one."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._ops.scaling import dequantize
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._planning import (
    Departure,
    Draft,
    LayerPlan,
    PathLike,
    departure_from,
    read_plan,
)
from fp8kit.torch._model import tensors
from fp8kit.torch._model.build import ModelCodeError
from fp8kit.torch._model.simulated import SimulatedModel

_SHORT = 64  # tokens


class Variant(NamedTuple):
    """`draft` is how `fp8kit quantize` writes it, and `obstacle` why it cannot."""

    model: SimulatedModel
    size: int
    draft: Draft | None = None
    obstacle: str | None = None

    @property
    def departure(self) -> Departure | None:
        """How transformers would depart from it, if it would."""
        plan = self.model.plan
        return self.draft.departure if self.draft else departure_from(plan, plan.source.config)


def planned(original: SimulatedModel, draft: Draft, format: Format) -> Variant:
    """What `quantize` would write, with its elements in `format`."""

    def in_format(layer: LayerPlan) -> LayerPlan:
        inputs = layer.inputs and layer.inputs._replace(
            scheme=dataclasses.replace(layer.inputs.scheme, format=format)
        )
        weights = dataclasses.replace(layer.scheme, format=format)
        return layer._replace(scheme=weights, inputs=inputs, packed=False)

    if format == (usual := scheme_of(draft.form.scheme).format):
        return Variant(original.under(draft.plan), draft.size, draft, draft.obstacle)
    model = original.under(draft.plan.with_layers(in_format))
    return Variant(model, draft.size, draft, f"loaders take only {usual}")


def stored(original: SimulatedModel, path: PathLike, weights_only: bool) -> Variant:
    """An existing checkpoint of the model."""
    plan, size = read_plan(path, activations=not weights_only)
    if not plan.layers:
        raise ValueError(f"{plan.source.path} has no quantized layer to measure")
    model = original.under(plan)
    ours, theirs = (
        {name: layer.weight.shape for name, layer in each.linears.items()}
        | {"the embedding": each.vocabulary, "their class": each.class_name}
        for each in (original, model)
    )
    if different := ours.items() ^ theirs.items():
        raise ValueError(
            f"{plan.source.path} is not made from {original.source.path}: "
            f"they differ in {min(name for name, _ in different)}"
        )
    return Variant(model, size)


@torch.no_grad()
def in_bfloat16(original: SimulatedModel, ids: Tensor) -> Variant | None:
    """The original in bfloat16, unless its code fails on these tokens in that type."""
    model = SimulatedModel(original.plan, dtype=torch.bfloat16)
    try:
        model.run(ids[:1, :_SHORT])
    except ModelCodeError:
        return None
    return Variant(model, 2 * sum(tensor.size for tensor in original.source.tensors.values()))


def far_from(original: SimulatedModel, model: SimulatedModel) -> list[str]:
    """The layers whose weights differ from the original's by more than rounding explains."""

    def is_near(layer: LayerPlan) -> bool:
        weight = tensors.read(original.source.tensors[layer.weight.name]).float()
        error = (dequantize(tensors.scaled(layer)) - weight).norm()
        return bool(error <= layer.scheme.format.eps * weight.norm())

    layers = (x for x in model.plan.layers.values() if x.weight.module in original.linears)
    return [layer.weight.module for layer in layers if not is_near(layer)]
