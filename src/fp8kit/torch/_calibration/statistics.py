"""What a layer's inputs and gradients say about how to round its weight.

A weight's error `E` is taken to cost `trace(G @ E @ H @ E.T)`. `H` holds the second moments of the
layer's inputs, and `G` those of the gradients at its outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.torch._model.rough import rough_type

_FEWEST_TOKENS = 64
# Correlations between inputs are shrunk by at least this, or they fit the text at hand too closely.
_SHRINKAGE = 0.05
# This share of the mean square is added to each square, so that a silent input still counts.
_DAMPING = 0.01
# How far a weight moves toward making up for earlier layers' errors: with no text, and with ample.
_REFIT, _AMPLE_TOKENS = (0.4, 0.8), 32768
# How much of the residual stream's error counts among those. Later layers take up the rest.
_STREAM = 0.6


class Feedback(NamedTuple):
    """Second moments, factored for rounding along one axis. Several may be stacked.

    Attributes:
        order: That in which positions are rounded, the costliest first.
        shares: Entry (j, i) is how much of the i-th rounded position's error the j-th takes up.
        costs: That of a squared error which is left at each position, in the order of rounding.
    """

    order: Tensor
    shares: Tensor
    costs: Tensor


class Statistics(NamedTuple):
    """`refit` is what a weight gains to undo the errors of earlier layers."""

    columns: Feedback
    refit: Tensor | None


class Originals(NamedTuple):
    """A layer in the original model, for the same tokens as in the quantized one.

    Attributes:
        streams: What its outputs are added to, in the original model and in the quantized one.
    """

    weight: Tensor
    inputs: Sequence[Tensor]
    streams: Sequence[tuple[Tensor, Tensor]] = ()


def gather(
    inputs: Sequence[Tensor],
    originals: Originals | None,
    token_weights: Tensor | None = None,
    block: int = 1,
) -> Statistics | str:
    """The statistics of some matrices with a row for each token, or why there are none.

    Args:
        inputs: From the model as it is quantized so far.
        originals: What to refit the weight to.
        token_weights: How much each token counts.
        block: How many neighbouring columns are rounded together.
    """
    if (tokens := sum(map(len, inputs))) < _FEWEST_TOKENS:
        return "it saw too few tokens"
    width, half = inputs[0].shape[1], inputs[0].shape[1] // 2
    weights = inputs[0].new_ones(tokens) if token_weights is None else token_weights
    parts = (weights / weights.mean())[:, None].split([len(x) for x in inputs])
    gram = inputs[0].new_zeros(width, width)
    kind = rough_type(gram.device, width)
    drift = originals and _Drift(originals, kind)
    effective_tokens = tokens**2 / float(torch.cat(parts).square().sum())
    for number, (x, part) in enumerate(zip(inputs, parts, strict=True)):
        scaled = (x * (root := part.sqrt())).to(kind)
        _add_product(gram[:, :half], scaled, scaled[:, :half])
        _add_product(gram[half:, half:], scaled[:, half:], scaled[:, half:])
        if drift:
            drift.add(number, x, scaled, root)
    gram.tril_().add_(gram.tril(-1).T)
    if not gram.isfinite().all():
        return "its inputs are not finite"
    # Fewer tokens for each input give less certain correlations.
    _raise_diagonal(gram, max(_SHRINKAGE, width / effective_tokens / 2))
    rising = _rising(gram.diagonal(), block)
    lower, failed = torch.linalg.cholesky_ex(gram[rising[:, None], rising])
    del gram
    if failed or not lower.isfinite().all():
        return "its statistics are singular"
    refit = None
    if drift:
        share = _REFIT[0] + (_REFIT[1] - _REFIT[0]) * min(1, tokens / _AMPLE_TOKENS)
        refit = drift.best_change(rising, lower).mul_(share)
        refit = refit if refit.isfinite().all() else None
    return Statistics(_feedback(rising, lower), refit)


class _Drift:
    """Sums each input times how far the layer's outputs would fall short of the original's."""

    def __init__(self, originals: Originals, kind: torch.dtype) -> None:
        self._originals, (height, width) = originals, originals.weight.shape
        # Where it is cheaper, the inputs' shortfall is summed, and meets the weight only once.
        is_of_outputs = bool(originals.streams) or 2 * height < width
        self._weight = originals.weight.to(kind) if is_of_outputs else None
        self._sums = originals.weight.new_zeros(width, height if is_of_outputs else width)

    def add(self, number: int, x: Tensor, scaled: Tensor, root: Tensor) -> None:
        """`scaled` is `x` times `root`, the square roots of its tokens' weights."""
        short = self._originals.inputs[number] - x
        if self._weight is not None:
            short = (short.to(scaled.dtype) @ self._weight.T).float()
        if self._originals.streams:
            short.add_(torch.sub(*self._originals.streams[number]), alpha=_STREAM)
        _add_product(self._sums, scaled, short.mul_(root).to(scaled.dtype))

    def best_change(self, rising: Tensor, lower: Tensor) -> Tensor:
        """By least squares, given the Cholesky factor of the inputs' moments in that order."""
        weight = self._originals.weight
        change = torch.cholesky_solve(self._sums[rising], lower)[rising.argsort()].T
        # A row that was pruned stays zeros.
        return weight @ change if self._weight is None else change * weight.any(1, keepdim=True)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a.T @ b`, whose factors may be narrower than the total."""
    if a.dtype == total.dtype:
        total.addmm_(a.T, b)
    else:
        total += a.T @ b


def row_feedback(moments: Tensor, shrinkage: float) -> Feedback:
    """The feedback within each group of rows, given a stack of their gradients' second moments.

    A group whose moments are of no use gets none.
    """
    moments, identity = moments.clone(), torch.eye(moments.shape[-1], device=moments.device)
    _raise_diagonal(moments, shrinkage)
    rising = moments.diagonal(0, -2, -1).argsort(stable=True)
    groups = torch.arange(len(moments), device=moments.device)[:, None, None]
    lower, failed = torch.linalg.cholesky_ex(moments[groups, rising[..., None], rising[:, None]])
    lower[(failed != 0) | ~lower.isfinite().all(-1).all(-1)] = identity
    return _feedback(rising, lower)


def _raise_diagonal(moments: Tensor, shrinkage: float) -> None:
    squares = moments.diagonal(0, -2, -1)
    squares += squares * shrinkage + squares.mean() * _DAMPING


def _rising(squares: Tensor, block: int) -> Tensor:
    """Whole blocks from the least sum to the largest, and within each, its columns likewise."""
    blocks = squares.view(-1, block)
    order = blocks.sum(1).argsort(stable=True)
    return (blocks.argsort(stable=True)[order] + order[:, None] * block).flatten()


def _feedback(rising: Tensor, lower: Tensor) -> Feedback:
    """The lower Cholesky factor in the rising order is the upper one in the order of rounding."""
    pivots = lower.diagonal(0, -2, -1).flip(-1)
    shares = lower.flip(-2, -1).div_(pivots[..., None, :]).triu_(1).mT
    return Feedback(rising.flip(-1), shares, (pivots / pivots.max()).square())
