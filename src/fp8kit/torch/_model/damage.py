"""How much each layer would harm the model's outputs, if it alone were quantized.

For small errors, KL is half their quadratic form in the Fisher information. So a layer's damage is
the square of each token's error at its output, taken along that token's gradient. This counts
errors that cancel across a layer's outputs, as calibration makes them do.
"""

import math
from collections.abc import Mapping

from torch import Tensor

from fp8kit._ops.scaling import dequantize
from fp8kit.checkpoint._planning import Damage, LayerPlan, Plan
from fp8kit.torch._model import tensors
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.gradients import run_backward
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text


def measure_damage(
    original: SimulatedModel, plans: Mapping[str, Plan], text: Text, progress: Progress
) -> Damage:
    """The damage of each layer of each plan, from one backward pass.

    A layer that this text does not reach gets the others' mean for each weight.
    """
    model = original.under(original.plan)  # a copy, whose layers get observers
    sums: dict[str, dict[str, float]] = {label: {} for label in plans}

    def observe(layer: FileLinear) -> None:
        name = layer.stored.name

        def add(x: Tensor, of_input: Tensor, of_output: Tensor) -> None:
            for label, plan in plans.items():
                if name in plan.layers:
                    harm = _damage(layer, plan.layers[name], x, of_input, of_output)
                    sums[label][name] = sums[label].get(name, 0.0) + harm

        layer.observer = add

    for layer in model.linears.values():
        if isinstance(layer, FileLinear):
            observe(layer)
    run_backward(model, text, "Weighing layers", progress)
    return {label: _completed(sums[label], plan) for label, plan in plans.items()}


def _damage(
    layer: FileLinear, planned: LayerPlan, x: Tensor, of_input: Tensor, of_output: Tensor
) -> float:
    error = dequantize(tensors.scaled(planned)).sub_(tensors.read(layer.stored))
    rounded = x
    if planned.inputs:  # a static scale is not known yet, and would round much the same
        rounded = dequantize(planned.inputs._replace(scale=None).quantize(x))
    of_weights = (of_output @ layer.rescaled(error.to(x.device))).mul_(rounded)
    return float(of_weights.addcmul_(of_input, rounded - x).sum(-1).double().square().sum())


def _completed(found: Mapping[str, float], plan: Plan) -> dict[str, float]:
    known = {name: harm for name, harm in found.items() if math.isfinite(harm)}
    weights = sum(plan.layers[name].weight.size for name in known)
    mean = math.fsum(known.values()) / max(1, weights)
    return {name: known.get(name, mean * x.weight.size) for name, x in plan.layers.items()}
