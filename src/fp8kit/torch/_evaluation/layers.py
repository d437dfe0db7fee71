"""Every layer's share of the damage, from one forward and one backward pass.

For small errors, KL is half their quadratic form in the Fisher information. Rounding errors are
nearly independent, so only its diagonal counts: the squared gradient of the log-likelihood of
tokens drawn from the model itself. Each value's damage is that times its own squared error.
"""

import contextlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.torch._evaluation.results import BINS, LOWEST_BIN, LayerCost, TensorCost
from fp8kit.torch._evaluation.variants import Original, Rule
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
    def __init__(self, layer: nn.Linear, rule: Rule) -> None:
        self.rule, self.weight = rule, layer.weight.detach()
        self.weights, self.inputs = _Tally(), _Tally()
        self.weights.observe(self.weight, rule.weights())

    def before(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A view, so that the input's gradient is this layer's part alone."""
        x = inputs[0].view_as(inputs[0]).requires_grad_()
        if activations := self.rule.activations:
            values = x.detach()
            self.inputs.observe(values, scaled := activations.quantize(values))
            x.register_hook(lambda gradient: self.inputs.blame(values, scaled, gradient))
        return x

    def after(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = inputs[0].detach().reshape(-1, self.weight.shape[1])

        def blame(gradient: Tensor) -> None:
            of_weight = gradient.reshape(-1, len(self.weight)).T @ rows
            self.weights.blame(self.weight, self.rule.weights(), of_weight)

        output.register_hook(blame)


def rank(
    original: Original, rules: Mapping[str, Rule], text: Text, progress: Progress
) -> dict[str, LayerCost]:
    """Worst first. A layer that holds NaN has a share of NaN, and is left out of the others'."""
    probes = {name: _Probe(original.layers[name], rule) for name, rule in rules.items()}
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name, probe in probes.items():
            hooks.enter_context(original.layers[name].register_forward_pre_hook(probe.before))
            hooks.enter_context(original.layers[name].register_forward_hook(probe.after))
        for batch in text.swept("Ranking layers", progress):
            logits = original.logits(batch).flatten(0, 1)
            logits.backward(_score(logits.detach(), generator))

    damages = [probe.weights.damage + probe.inputs.damage for probe in probes.values()]
    total = sum(filter(math.isfinite, damages)) or 1.0
    costs = {
        name: LayerCost(
            share=(probe.weights.damage + probe.inputs.damage) / total,
            weights=probe.weights.cost(total),
            activations=probe.inputs.cost(total) if probe.rule.activations else None,
        )
        for name, probe in probes.items()
    }
    return dict(
        sorted(costs.items(), key=lambda item: (not math.isnan(item[1].share), -item[1].share))
    )


def _score(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A gradient with the covariance of a drawn token's, `diag(p) - p p'`.

    It draws a sign for every token and not one token, so that rare ones add less noise.
    """
    p = logits.softmax(-1)
    signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
    noise = p.sqrt().mul_(signs)
    return noise.sub_(p.mul_(noise.sum(-1, keepdim=True)))
