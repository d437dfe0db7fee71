"""Every layer's share of the damage, from one forward and one backward pass.

For small errors, KL is half their quadratic form in the Fisher information. Rounding errors are
nearly independent, so only its diagonal counts: the squared gradient of the log-likelihood of
tokens drawn from the model itself. Each value's damage is that times its own squared error.
For outputs that are no distribution, the identity takes the Fisher information's place.
"""

import math

import torch
from torch import Tensor

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.checkpoint._planning import LayerPlan, Plan
from fp8kit.torch._evaluation.results import BINS, LOWEST_BIN, LayerCost, TensorCost
from fp8kit.torch._model import tensors
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.gradients import run_backward
from fp8kit.torch._model.heap import release_free_memory
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text


class _Tally:
    """Running totals of the rounding error in one layer's weights, or in its inputs."""

    def __init__(self) -> None:
        self.damage = self.amax = self.squares = 0.0
        self.count = self.flushed = 0
        self.histogram = torch.zeros(BINS, dtype=torch.int64)

    def observe(self, x: Tensor, scaled: ScaledArray) -> None:
        if not x.numel():
            return
        top = torch.full(x.shape, scaled.scheme.format._max_code, dtype=torch.uint8)
        size = x.abs()
        scheme = unpacked_scheme(scaled.scheme)
        fraction = size / dequantize(
            ScaledArray(top, scaled.scale, scheme, tensor_scale=scaled.tensor_scale)
        )
        # A bin takes its upper edge, with two ulps to spare, since a scale is rounded too.
        exponents = (
            (fraction.view(torch.int32) - 3 >> 23).sub_(127 + LOWEST_BIN).clamp_(0, BINS - 1)
        )
        nonzero = int(x.count_nonzero())
        self.histogram += exponents.flatten().bincount(minlength=BINS)
        self.histogram[0] -= x.numel() - nonzero
        self.count += x.numel()
        self.amax = max(self.amax, float(size.max()))
        self.squares += float(size.square_().sum())
        self.flushed += max(0, nonzero - int(dequantize(scaled).count_nonzero()))

    def blame(self, x: Tensor, scaled: ScaledArray, gradient: Tensor) -> None:
        self.damage += float(dequantize(scaled).sub_(x).mul_(gradient).square_().sum())

    def cost(self, total: float) -> TensorCost:
        count = max(1, self.count)
        return TensorCost(
            share=self.damage / total,
            max_over_rms=self.amax / math.sqrt(self.squares / count) if self.squares else 0.0,
            clipped=int(self.histogram[-LOWEST_BIN:].sum()) / count,
            flushed=self.flushed / count,
            histogram=tuple(self.histogram.tolist()),
        )


class _Probe:
    """Observes one wide layer's backward pass, to find what quantizing it by `plan` would cost."""

    def __init__(self, layer: FileLinear, plan: LayerPlan) -> None:
        self.layer, self.plan = layer, plan
        self.weights, self.inputs = _Tally(), _Tally()
        self.weights.observe(self._weight(), tensors.scaled(plan))

    def __call__(self, x: Tensor, of_input: Tensor, of_output: Tensor) -> None:
        if self.plan.inputs:
            self.inputs.observe(x, scaled := self.plan.inputs.quantize(x))
            self.inputs.blame(x, scaled, of_input)
        height, width = self.plan.weight.shape
        of_weight = self.layer.rescaled(of_output.reshape(-1, height).T @ x.reshape(-1, width))
        self.weights.blame(self._weight(), tensors.scaled(self.plan), of_weight)

    def _weight(self) -> Tensor:
        return tensors.read(self.layer.stored).float()


def rank(
    original: SimulatedModel, plan: Plan, text: Text, progress: Progress
) -> dict[str, LayerCost]:
    """Worst first. A layer that holds NaN has a share of NaN, and is left out of the others'."""
    model = original.under(original.plan)  # a copy, whose modules are changed here
    probes = {}
    for planned in plan.layers.values():
        if isinstance(layer := model.linears.get(name := planned.weight.module), FileLinear):
            layer.observer = probes[name] = _Probe(layer, planned)
            release_free_memory()
    run_backward(model, text, "Ranking layers", progress)

    damages = [probe.weights.damage + probe.inputs.damage for probe in probes.values()]
    total = sum(filter(math.isfinite, damages)) or 1.0
    costs = {
        name: LayerCost(
            share=(probe.weights.damage + probe.inputs.damage) / total,
            weights=probe.weights.cost(total),
            activations=probe.inputs.cost(total) if probe.plan.inputs else None,
        )
        for name, probe in probes.items()
    }
    return dict(
        sorted(costs.items(), key=lambda item: (not math.isnan(item[1].share), -item[1].share))
    )
