"""How much each layer would harm the model's outputs, if it alone were quantized.

For small errors, KL is half their quadratic form in the Fisher information. So a layer's damage is
the square of the errors at its outputs, taken along their gradients. This counts errors that cancel
across outputs, as calibration makes them do, and those that add up across tokens in attention.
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
    model = original.under(original.plan).roughly()  # a copy, whose layers get observers
    sums: dict[str, dict[str, float]] = {label: {} for label in plans}

    def observe(layer: FileLinear) -> None:
        name = layer.stored.name

        def add(x: Tensor, of_input: Tensor, of_output: Tensor) -> None:
            for label, plan in plans.items():
                if name in plan.layers:
                    harm = _damage(layer, plan.layers[name], x, of_output)
                    sums[label][name] = sums[label].get(name, 0.0) + harm

        layer.observer = add

    for layer in model.linears.values():
        if isinstance(layer, FileLinear):
            observe(layer)
    run_backward(model, text, "Weighing layers", progress)
    return {label: _completed(sums[label], plan) for label, plan in plans.items()}


def _damage(layer: FileLinear, planned: LayerPlan, x: Tensor, gradient: Tensor) -> float:
    weight = tensors.read(layer.stored).float()
    error = layer.rescaled(dequantize(tensors.scaled(planned)).sub_(weight).to(x.device))
    if planned.inputs:  # a static scale is not known yet, and would round much the same
        rounded = dequantize(planned.inputs._replace(scale=None).quantize(x))
        misses = rounded @ error.T + (rounded - x) @ layer.rescaled(weight.to(x.device)).T
    else:
        misses = x @ error.T
    terms = misses.mul_(gradient).reshape(-1, layer.out_features).double()
    # The square of the sum of all terms is right on average, but far too noisy. So the terms are
    # summed over the outputs and over the tokens in turn, and the two effects are multiplied.
    sums = terms.sum(1), terms.sum(0), terms
    over_outputs, over_tokens, alone = (float(each.square().sum()) for each in sums)
    return over_outputs * over_tokens / alone if alone else 0.0


def _completed(found: Mapping[str, float], plan: Plan) -> dict[str, float]:
    known = {name: harm for name, harm in found.items() if math.isfinite(harm)}
    weights = sum(plan.layers[name].weight.size for name in known)
    mean = math.fsum(known.values()) / max(1, weights)
    return {name: known.get(name, mean * x.weight.size) for name, x in plan.layers.items()}
