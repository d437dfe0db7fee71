"""What a layer's inputs say about how to round its weight."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FEWEST_TOKENS = 64
# Correlations between inputs are shrunk by this, or else they fit the text at hand too closely.
_SHRINKAGE = 0.1
# This share of the mean square is added to each input's, so that a silent input still counts.
_DAMPING = 0.01
# How far a weight moves toward making up for the errors of earlier layers.
_REFIT = 0.5


class Statistics(NamedTuple):
    """The second moments of the inputs, factored as `R @ R.T` with `R` upper triangular.

    Attributes:
        order: The inputs from the largest mean square to the least, in which columns are rounded.
        feedback: Entry (j, i) is how much of the i-th rounded column's error the j-th takes up.
        importance: The cost of a squared error in each column, in the weight's own order.
        refit: `weight @ refit` is what a weight gains to undo earlier layers' errors, or None.
    """

    order: Tensor
    feedback: Tensor
    importance: Tensor
    refit: Tensor | None


def gather(inputs: Sequence[Tensor], originals: Sequence[Tensor] | None) -> Statistics | str:
    """The statistics of some matrices with a row for each token, or why there are none.

    `inputs` come from the model as it is quantized so far, and `originals` are the same tokens'
    inputs in the original model.
    """
    if (tokens := sum(map(len, inputs))) < _FEWEST_TOKENS:
        return "it saw too few tokens"
    width = inputs[0].shape[1]
    gram = inputs[0].new_zeros(width, width)
    for x in inputs:
        gram[:, : width // 2].addmm_(x.T, x[:, : width // 2])
        gram[width // 2 :, width // 2 :].addmm_(x[:, width // 2 :].T, x[:, width // 2 :])
    gram = gram.tril_() + gram.tril(-1).T
    squares = gram.diagonal()
    if not gram.isfinite().all():
        return "its inputs are not finite"
    # Fewer tokens for each input give less certain correlations.
    squares += squares * max(_SHRINKAGE, width / tokens / 2) + squares.mean() * _DAMPING
    # The lower factor of the reversed order is the upper factor of the wanted one.
    rising = squares.argsort(stable=True)
    lower, failed = torch.linalg.cholesky_ex(gram[rising][:, rising])
    if failed or not lower.isfinite().all():
        return "its statistics are singular"
    refit = None
    if originals is not None:
        drift = torch.zeros_like(gram)
        for x, original in zip(inputs, originals, strict=True):
            drift.addmm_(x.T, original - x, alpha=_REFIT)
        refit = torch.cholesky_solve(drift[rising], lower)[rising.argsort()].T
        refit = refit if refit.isfinite().all() else None
    upper = lower.flip(0, 1)
    importance = lower.diagonal().square()[rising.argsort()]
    feedback = (upper / upper.diagonal()).T.contiguous()
    return Statistics(rising.flip(0), feedback, importance / importance.max(), refit)
