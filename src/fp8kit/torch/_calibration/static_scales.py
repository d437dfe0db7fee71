"""Scales that are fixed from the largest magnitudes seen."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8kit._ops.scaling import quantize
from fp8kit._spec.messages import and_more
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import HEADROOM, LayerPlan, Plan, Prepared, tensor_scale_for
from fp8kit.torch._calibration.layers import any_expert
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.simulated import SimulatedModel

# Loaders round these scales to the model's type, so they are rounded up to bfloat16 beforehand.
_FP8 = Scheme("e4m3fn", scale_format="bfloat16")


def without_unreached_layers(prepared: Prepared, model: SimulatedModel, ids: Tensor) -> Prepared:
    """Keep wide the layers that one short pass never calls, as they can get no static scale."""
    called = set()

    def note(layer: Any, inputs: object) -> None:
        called.add(any_expert(layer.stored.name))

    with contextlib.ExitStack() as hooks:
        for layer in model.linears.values():
            if isinstance(layer, FileLinear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        model.run(ids)
    # The new plan may be in another form, which has other layers.
    while unseen := [name for name in prepared.plan.layers if any_expert(name) not in called]:
        if not prepared.request.selection.wide.keys().isdisjoint(unseen):
            raise CheckpointError(
                f"the model never calls {and_more(unseen)} on text, so no static scale can be "
                "found for its input: drop `include` or `static`"
            )
        prepared = prepared.keeping_wide(dict.fromkeys(unseen, "text never reaches it"))
    return prepared


def with_input_scales(plan: Plan, maxima: Mapping[str, float]) -> Plan:
    """Measure the plan's static scales, given the largest input of each weight's layer.

    Servers use one scale for the experts of a layer, and for layers that they fuse.
    """
    largest: dict[str, float] = defaultdict(float)
    for name, amax in maxima.items():
        _require_finite(f"the input of {name.removesuffix('.weight')}", amax)
        largest[any_expert(name)] = max(amax, largest[any_expert(name)])

    def measured(layer: LayerPlan) -> LayerPlan:
        if layer.inputs is None or layer.inputs.scale is None:  # its scheme has no static scale
            return layer
        amax = max(largest[any_expert(peer.name)] for peer in layer.peers)
        return layer._replace(inputs=layer.inputs._replace(scale=_scale(layer.inputs.scheme, amax)))

    return plan.with_layers(measured)


def fp8_scale(what: str, amax: float) -> float:
    """The static scale for FP8 values whose largest magnitude was `amax`. `what` names them."""
    _require_finite(what, amax)
    return _scale(_FP8, amax)


def _scale(scheme: Scheme, amax: float) -> float:
    if scheme.tensor_scale:
        return tensor_scale_for(scheme, amax * HEADROOM)
    return float(quantize(torch.tensor(amax * HEADROOM, dtype=torch.float64), _FP8).scale)


def _require_finite(what: str, amax: float) -> None:
    if not math.isfinite(amax):
        raise CheckpointError(f"{what} reaches NaN or Inf on this text, so it has no static scale")
