"""Chooses factors that even out each layer's inputs against its weights, as SmoothQuant does."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import Factors, LayerPlan, Plan, Source, Store, rescaled_source
from fp8kit.torch._calibration.folds import Fold, find_folds
from fp8kit.torch._calibration.tokens import one_by_one
from fp8kit.torch._model import tensors
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

# A column is multiplied by (its inputs' RMS / its weights' RMS) to this power.
_POWER_FOR_FP4_INPUTS, _POWER = 0.5, 0.25
_LARGEST_FACTOR = 16  # which keeps a float16 model well within its range
_MOST_TOKENS, _VERIFIED_TOKENS = 2048, 64
_TOLERANCE = 1e-3  # for the outputs' relative error, in float32


def kept_factors(
    original: SimulatedModel,
    layers: Mapping[str, LayerPlan],
    batches: Sequence[Tensor],
    store: Store,
    progress: Progress,
) -> dict[str, Factors]:
    """The factors, which the store keeps: the layers in it fit no others."""
    if not (arrays := store.get("factors")):
        found = find_factors(original, layers, batches, progress)
        fields = ((name, *field) for name, x in found.items() for field in x._asdict().items())
        arrays = {f"{key} {name}": np.float32(x) for name, key, x in fields if x is not None}
        store.put("factors", **arrays)
    factors: dict[str, Factors] = {}
    for label, values in arrays.items():
        key, _, name = label.partition(" ")
        factors[name] = factors.get(name, Factors())._replace(**{key: values})
    return factors


def find_factors(
    original: SimulatedModel,
    layers: Mapping[str, LayerPlan],
    batches: Sequence[Tensor],
    progress: Progress,
) -> dict[str, Factors]:
    """The factors for each tensor. It raises if there are none, or if they change the outputs."""
    windows = one_by_one(batches)
    step = -(-sum(map(torch.numel, windows)) // _MOST_TOKENS)
    factors: dict[str, Factors] = {}
    for fold in find_folds(original, Text.of(windows[::step]), progress):
        if rules := [layers[name].inputs for name in fold.takers if name in layers]:
            is_fp4 = any(rule and rule.scheme.format.bits == 4 for rule in rules)
            power = _POWER_FOR_FP4_INPUTS if is_fp4 else _POWER
            _move(fold, _for_channels(fold, original.source, power), original.source, factors)
    if not factors:
        raise CheckpointError(
            f"no layer of this {original.class_name} takes its input from a tensor that could "
            "undo a factor: drop `rescale`"
        )
    exact = original.under(Plan(rescaled_source(original.source, factors, "float32")))
    expected, found = (
        x.outputs(windows[0][:, :_VERIFIED_TOKENS]).values for x in (original, exact)
    )
    if not (found - expected).norm() <= _TOLERANCE * expected.norm():
        raise CheckpointError(
            f"rescaling would change what this {original.class_name} computes: drop `rescale`"
        )
    return factors


def _for_channels(fold: Fold, source: Source, power: float) -> Tensor:
    """A factor for each output of the giver, around 1. It is 1 for one that is dead or unused."""
    columns = sum(tensors.read(source.tensors[n]).float().square().sum(0) for n in fold.takers)
    inputs, weights = (
        torch.zeros(source.tensors[fold.giver].shape[0]).index_add_(0, fold.channels, x.float())
        for x in (fold.squares, torch.as_tensor(columns))
    )
    logarithms = (inputs / weights).log() * (power / 2)
    is_usable = logarithms.isfinite()
    centred = torch.where(is_usable, logarithms - logarithms[is_usable].mean(), 0)
    return centred.exp().clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _move(fold: Fold, wanted: Tensor, source: Source, factors: dict[str, Factors]) -> None:
    """Divide the giver's outputs, and multiply the takers' columns to match."""
    giver = source.tensors[fold.giver]
    if len(giver.shape) == 1:
        # A norm's new gain is rounded to its type, so the factor is that by which it truly changes.
        gain = (stored := tensors.read(giver)).float() + fold.offset
        ratios = gain / ((gain / wanted - fold.offset).to(stored.dtype).float() + fold.offset)
        wanted = torch.where(ratios.isfinite() & (ratios > 0), ratios, 1)
        factors[giver.name] = Factors(columns=(1 / wanted).numpy(), offset=fold.offset)
    else:
        factors[giver.name] = factors.get(giver.name, Factors())._replace(rows=(1 / wanted).numpy())
    if fold.bias:
        factors[fold.bias] = Factors(columns=(1 / wanted).numpy())
    for name in fold.takers:
        factors[name] = factors.get(name, Factors())._replace(columns=wanted[fold.channels].numpy())
