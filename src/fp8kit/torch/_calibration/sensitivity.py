"""How much each layer's outputs matter to the model's, from a backward pass over the text."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8kit.checkpoint._planning import LayerPlan, Store
from fp8kit.torch._calibration.layers import callable_layers
from fp8kit.torch._calibration.statistics import Feedback, row_feedback
from fp8kit.torch._model.gradients import run_backward
from fp8kit.torch._model.rough import rough_type
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

_WINDOW = 512  # the most tokens in one pass, unless a sequence is longer
_SMALLEST_GROUP, _LARGEST_GROUP = 64, 1024
_SMALL_MOMENTS = 1 << 29
# Correlations between outputs are shrunk by this. Those within attention's heads are more certain.
_SHRINKAGE_IN_ATTENTION, _SHRINKAGE = 0.3, 1.0
_DONE = "sensitivities"


class Sensitivity(NamedTuple):
    """The feedback between a weight's rows, and the norm of each token's gradient."""

    rows: Feedback
    token_weights: Tensor


def group_sizes(layers: Mapping[str, LayerPlan]) -> dict[str, int]:
    """How many rows of each weight give each other feedback.

    Their moments take about a byte for each weight, or `_SMALL_MOMENTS` bytes if that is more.
    """
    per_weight = max(1, _SMALL_MOMENTS / max(1, sum(x.weight.size for x in layers.values())))

    def size(height: int, width: int) -> int:
        most = min(_LARGEST_GROUP, max(_SMALLEST_GROUP, int(width * per_weight / 4)))
        return height if height <= most else 1 << most.bit_length() - 1

    return {name: size(*layer.weight.shape) for name, layer in layers.items()}


def stored_bytes(layers: Mapping[str, LayerPlan], tokens: int) -> int:
    """The most that the sensitivities take in the store, if each layer sees each token once."""
    sizes = ((layers[name].weight.shape[0], size) for name, size in group_sizes(layers).items())
    return sum(4 * (-(-height // size) * size**2 + tokens) + 1024 for height, size in sizes)


def measure(
    original: SimulatedModel,
    planned: Mapping[str, LayerPlan],
    batches: Sequence[Tensor],
    store: Store,
    progress: Progress,
) -> None:
    """Put the sensitivity of each layer that the text reaches in the store, unless it is there."""
    if store.get(_DONE):
        return
    model = original.under(original.plan).roughly()  # a copy, whose layers get observers
    moments, sizes = {}, group_sizes(planned)
    for name, layer in (layers := callable_layers(model, planned)).items():
        layer.observer = moments[name] = _Moments(layer.out_features, sizes[name], model.device)
    pieces = [x for batch in batches for x in batch.split(max(1, _WINDOW // batch.shape[1]))]
    run_backward(model, Text.of(pieces), "Weighing outputs", progress)
    for name, layer in layers.items():
        layer.observer = None  # a model is freed only by the next garbage collection
        if (found := moments.pop(name)).norms:
            norms = torch.cat(found.norms).cpu().numpy()
            store.put(f"sensitivity of {name}", moments=found.sums.cpu().numpy(), norms=norms)
    store.put(_DONE, done=True)


def stored(store: Store, name: str, device: torch.device) -> Sensitivity | None:
    """A weight's sensitivity, unless the model's outputs do not depend on it."""
    if not (found := store.get(f"sensitivity of {name}")):
        return None
    moments, norms = (torch.from_numpy(found[key]).to(device) for key in ("moments", "norms"))
    if not 0 < float(norms.sum()) < math.inf:
        return None
    in_attention = re.search("attn|attention", name, re.IGNORECASE)
    shrinkage = _SHRINKAGE_IN_ATTENTION if in_attention else _SHRINKAGE
    return Sensitivity(row_feedback(moments, shrinkage), norms)


class _Moments:
    """Sums `g g' / |g|` over the tokens' gradients `g`, within each group of a layer's outputs.

    The inputs' moments are weighted by `|g|`, so that the two together count `g g'` once.
    """

    def __init__(self, height: int, size: int, device: torch.device) -> None:
        self.sums = torch.zeros(-(-height // size), size, size, device=device)
        self.norms: list[Tensor] = []

    def __call__(self, x: Tensor, of_input: Tensor, of_output: Tensor) -> None:
        gradients, (groups, size, _) = of_output.flatten(0, -2), self.sums.shape
        self.norms.append(norms := gradients.norm(dim=1))
        gradients = gradients * torch.where(norms > 0, norms.rsqrt(), 0)[:, None]
        gradients = gradients.to(rough_type(gradients.device, size))
        padded = nn.functional.pad(gradients, (0, groups * size - gradients.shape[1]))
        by_group = padded.view(-1, groups, size).transpose(0, 1)
        self.sums += by_group.mT @ by_group
