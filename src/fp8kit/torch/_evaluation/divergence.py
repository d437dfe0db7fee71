"""Measures variants of a model against the original, one batch at a time."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8kit.torch._evaluation.results import SchemeCost
from fp8kit.torch._evaluation.variants import Original, Variant
from fp8kit.torch._model.text import Progress, Text

# Neighbouring tokens are not independent, so the error comes from the sums of runs this long.
_RUN = 32


class _Tally:
    def __init__(self, run: int) -> None:
        self.run, self.runs, self.agreed, self.predicted, self.surprise = run, 0, 0, 0, 0.0
        self.sums = torch.zeros(2, dtype=torch.float64)  # of each run's KL and length
        self.products = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, logits: Tensor, expected: Tensor, ids: Tensor) -> None:
        """Add the results of one sequence. `expected` holds the original's log-probabilities."""
        for start in range(0, len(ids), self.run):
            span = slice(start, start + self.run)
            ours, theirs = logits[span].float().log_softmax(-1), expected[span]
            terms = torch.where(theirs > -math.inf, theirs.exp() * (theirs - ours), 0)
            run = torch.tensor([terms.sum(-1).double().sum(), len(ours)], dtype=torch.float64)
            self.sums += run
            self.products += run.outer(run)
            self.runs += 1
            self.agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            self.predict(ours, ids[start + 1 : span.stop + 1])

    def predict(self, log_probabilities: Tensor, following: Tensor) -> None:
        self.surprise -= float(log_probabilities.gather(1, following[:, None]).double().sum())
        self.predicted += len(following)

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self.surprise / self.predicted, dtype=torch.float64).exp())

    def cost(self, variant: Variant) -> SchemeCost:
        total, tokens = self.sums.tolist()
        residual = torch.tensor([1, -total / tokens], dtype=torch.float64)
        squares = (residual @ self.products @ residual).clamp(min=0)
        return SchemeCost(
            kl=total / tokens,
            kl_error=math.sqrt(squares * self.runs / (self.runs - 1)) / tokens,
            perplexity=self.perplexity,
            top1_agreement=self.agreed / tokens,
            size=variant.size,
            obstacle=variant.obstacle,
        )


@torch.no_grad()
def measure(
    original: Original, variants: Mapping[str, Variant], text: Text, stage: str, progress: Progress
) -> tuple[float, dict[str, SchemeCost]]:
    """The original's perplexity, and each variant's cost, best first."""
    run = max(1, min(_RUN, text.tokens // 8))
    own, tallies = _Tally(run), {name: _Tally(run) for name in variants}
    for batch in text.swept(stage, progress):
        expected = original.logits(batch).float().log_softmax(-1)
        if expected.isnan().any():
            raise ValueError(f"{original.source.path} gives NaN even before it is quantized")
        for log_probabilities, ids in zip(expected, batch, strict=True):
            own.predict(log_probabilities, ids[1:])
        for name, variant in variants.items():
            for sequence in zip(variant.logits(batch), expected, batch, strict=True):
                tallies[name].add(*sequence)

    costs = {name: tally.cost(variants[name]) for name, tally in tallies.items()}
    ranked = sorted(costs, key=lambda name: (math.isnan(costs[name].kl), costs[name].kl))

    def ties(name: str) -> tuple[str, ...]:
        a = costs[name]
        near = (n for n in ranked if abs(a.kl - costs[n].kl) <= a.kl_error + costs[n].kl_error)
        return tuple(other for other in near if other != name)

    return own.perplexity, {n: dataclasses.replace(costs[n], ties=ties(n)) for n in ranked}
