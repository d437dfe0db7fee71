"""How far quantized models are from the original, on the tokens that were held out."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit.torch._activations import Activations
from fp8kit.torch._calibration.model import Model
from fp8kit.torch._calibration.results import Measure
from fp8kit.torch._model.text import Progress


def score(
    model: Model,
    batches: Sequence[Tensor],
    variants: Sequence[Callable[[str], ScaledArray]],
    activations: Mapping[str, Activations],
    narrow_cache: Callable[[], AbstractContextManager[None]],
    progress: Progress,
) -> tuple[Measure, list[float]]:
    """The measure, and its value for each variant. A variant gives a weight by its name.

    The variants run inside `narrow_cache()`, and the original outside it.
    """
    sums, total, is_logits = [0.0] * len(variants), 0.0, True
    for done, batch in enumerate(batches):
        progress("Measuring", done, len(batches))
        expected, is_logits = _outputs(model, batch, model.original, {})
        total += len(expected) if is_logits else float(expected.double().square().sum())
        for at, variant in enumerate(variants):
            with narrow_cache():
                found = _outputs(model, batch, functools.partial(_values, variant), activations)[0]
            if is_logits:
                terms = torch.where(expected > -math.inf, expected.exp() * (expected - found), 0)
            else:
                terms = (found - expected).square()
            sums[at] += float(terms.sum(-1).double().sum())
    progress("Measuring", len(batches), len(batches))
    return "KL" if is_logits else "Squared error", [x / (total or 1) for x in sums]


def _values(variant: Callable[[str], ScaledArray], name: str) -> Tensor:
    values: Tensor = dequantize(variant(name))
    return values


def _outputs(
    model: Model,
    batch: Tensor,
    weights: Callable[[str], Tensor],
    activations: Mapping[str, Activations],
) -> tuple[Tensor, bool]:
    """The outputs as a matrix, and whether its rows are log-probabilities."""
    for name, layer in model.layers.items():
        layer.read, layer.activations = functools.partial(weights, name), activations.get(name)
    output = model.run(batch)
    logits = getattr(output, "logits", None)
    if logits is not None and logits.shape[-1] > 1:
        return logits.flatten(0, -2).log_softmax(-1), True
    return output[0].flatten(0, -2), False
