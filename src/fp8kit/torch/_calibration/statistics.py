"""What a layer's inputs and gradients say about how to round its weight.

A weight's error `E` is taken to cost `trace(G @ E @ H @ E.T)`. `H` holds the second moments of the
layer's inputs, and `G` those of the gradients at its outputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FEWEST_TOKENS = 64
# Correlations between inputs are shrunk by at least this, or they fit the text at hand too closely.
_SHRINKAGE = 0.1
# This share of the mean square is added to each square, so that a silent input still counts.
_DAMPING = 0.01
# How far a weight moves toward making up for the errors of earlier layers.
_REFIT = 0.5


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
    """`weight @ refit` is what a weight gains to undo the errors of earlier layers."""

    columns: Feedback
    refit: Tensor | None


def gather(
    inputs: Sequence[Tensor],
    originals: Sequence[Tensor] | None,
    token_weights: Tensor | None = None,
    block: int = 1,
) -> Statistics | str:
    """The statistics of some matrices with a row for each token, or why there are none.

    Args:
        inputs: From the model as it is quantized so far.
        originals: The same tokens' inputs in the original model.
        token_weights: How much each token counts.
        block: How many neighbouring columns are rounded together.
    """
    if (tokens := sum(map(len, inputs))) < _FEWEST_TOKENS:
        return "it saw too few tokens"
    width, half = inputs[0].shape[1], inputs[0].shape[1] // 2
    weights = inputs[0].new_ones(tokens) if token_weights is None else token_weights
    parts = (weights / weights.mean())[:, None].split([len(x) for x in inputs])
    gram = inputs[0].new_zeros(width, width)
    drift = None if originals is None else torch.zeros_like(gram)
    for number, (x, part) in enumerate(zip(inputs, parts, strict=True)):
        weighted = (x * part).T
        gram[:, :half].addmm_(weighted, x[:, :half])
        gram[half:, half:].addmm_(weighted[half:], x[:, half:])
        if drift is not None and originals is not None:
            drift.addmm_(weighted, originals[number] - x, alpha=_REFIT)
    gram.tril_().add_(gram.tril(-1).T)
    if not gram.isfinite().all():
        return "its inputs are not finite"
    # Fewer tokens for each input give less certain correlations.
    effective_tokens = tokens**2 / float(torch.cat(parts).square().sum())
    _raise_diagonal(gram, max(_SHRINKAGE, width / effective_tokens / 2))
    rising = _rising(gram.diagonal(), block)
    lower, failed = torch.linalg.cholesky_ex(gram[rising[:, None], rising])
    del gram
    if failed or not lower.isfinite().all():
        return "its statistics are singular"
    refit = None
    if drift is not None:
        refit = torch.cholesky_solve(drift[rising], lower)[rising.argsort()].T
        refit = refit if refit.isfinite().all() else None
    return Statistics(_feedback(rising, lower), refit)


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
