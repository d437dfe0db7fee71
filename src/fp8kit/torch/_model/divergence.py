"""Measures how far models are from their original, one batch at a time."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.torch._model.measure import Measure
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

# Neighbouring tokens are not independent, so the error comes from the sums of runs this long.
_RUN = 32


class Divergence(NamedTuple):
    """One model's distance from the original, with its standard error.

    Attributes:
        perplexity: The model's own, if it is a causal language model.
        top1_agreement: The share of distributions whose likeliest entry is the original's.
    """

    mean: float
    error: float
    perplexity: float | None
    top1_agreement: float | None


class Comparison(NamedTuple):
    """The original's `perplexity`, and the divergence of each other model."""

    measure: Measure
    perplexity: float | None
    divergences: dict[str, Divergence]


@torch.no_grad()
def compare(
    original: SimulatedModel,
    others: Mapping[str, SimulatedModel],
    text: Text,
    stage: str,
    progress: Progress,
) -> Comparison:
    """Run all models on the same text."""
    run, predicts = max(1, min(_RUN, text.tokens // 8)), original.is_decoder
    own, tallies = _Perplexity(), {name: _Sums(run, predicts) for name in others}
    for batch in text.with_progress(stage, progress):
        expected, are_logits = original.outputs(batch)
        expected, batch = (
            expected.log_softmax(-1) if are_logits else expected,
            batch.to(expected.device),
        )
        if expected.isnan().any():
            raise CheckpointError(f"{original.source.path} gives NaN even before it is quantized")
        for log_probabilities, ids in zip(expected, batch, strict=True) if predicts else ():
            own.add(log_probabilities, ids[1:])
        for name, model in others.items():
            for sequence in zip(model.outputs(batch).values, expected, batch, strict=True):
                tallies[name].add(*sequence, are_logits)
    found = {name: tally.divergence(are_logits) for name, tally in tallies.items()}
    return Comparison("KL" if are_logits else "Squared error", own.value, found)


class _Perplexity:
    def __init__(self) -> None:
        self._surprise, self._tokens = 0.0, 0

    def add(self, log_probabilities: Tensor, following: Tensor) -> None:
        self._surprise -= float(log_probabilities.gather(1, following[:, None]).double().sum())
        self._tokens += len(following)

    @property
    def value(self) -> float | None:
        if not self._tokens:
            return None
        return float(torch.tensor(self._surprise / self._tokens, dtype=torch.float64).exp())


class _Sums:
    """Either measure is a ratio of sums: of KL over positions, or of errors over squares."""

    def __init__(self, run: int, predicts: bool) -> None:
        self._run, self._predicts, self._perplexity = run, predicts, _Perplexity()
        self._runs = self._agreed = 0
        self._sums = torch.zeros(2, dtype=torch.float64)  # of each run's numerator and denominator
        self._products = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, found: Tensor, expected: Tensor, ids: Tensor, are_logits: bool) -> None:
        """Add one sequence. Where `found` are logits, `expected` are log-probabilities."""
        for start in range(0, len(found), self._run):
            span = slice(start, start + self._run)
            ours, theirs = found[span], expected[span]
            if are_logits:
                ours = ours.log_softmax(-1)
                terms = torch.where(theirs > -math.inf, theirs.exp() * (theirs - ours), 0)
                whole = float(len(ours))
                self._agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            else:
                terms, whole = (ours - theirs).square(), float(theirs.double().square().sum())
            if self._predicts:
                self._perplexity.add(ours, ids[start + 1 : span.stop + 1])
            run = torch.tensor([float(terms.sum(-1).double().sum()), whole], dtype=torch.float64)
            self._sums += run
            self._products += run.outer(run)
            self._runs += 1

    def divergence(self, are_logits: bool) -> Divergence:
        total, whole = self._sums.tolist()
        mean = max(total, 0.0) / (whole := whole or 1.0)  # rounding may leave a KL just below 0
        residual = torch.tensor([1, -mean], dtype=torch.float64)
        squares = float((residual @ self._products @ residual).clamp(min=0))
        error = math.sqrt(squares * self._runs / max(1, self._runs - 1)) / whole
        agreement = self._agreed / whole if are_logits else None
        return Divergence(mean, error, self._perplexity.value, agreement)
