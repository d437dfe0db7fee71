"""`export`: a model that was trained in FP8, as a checkpoint with its layers' own codes."""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from fp8kit._ops.scaling import quantize
from fp8kit._spec.recipe import Recipe
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.checkpoint import Summary
from fp8kit.checkpoint._planning import Dialect, PathLike, TrainedLayer, prepare_trained
from fp8kit.torch._memory_source import memory_source, plain_name, unwrapped
from fp8kit.torch._training import experts
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.operands import WEIGHT


def export(
    model: nn.Module,
    out: PathLike,
    *,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    weights_only: bool = False,
    rehearse: bool = False,
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Write a converted model with the very codes and scales that its layers use in evaluation.

    Layers that were not converted stay wide. So do those that `checkpoint.quantize` would keep,
    such as the output head, and a warning names them. The options are that function's. A tokenizer
    is no part of a model, so save it to `out` afterwards. `overwrite` keeps one that is there.

    >>> export(nn.Linear(2, 2), "unused")
    Traceback (most recent call last):
    ValueError: the model has no FP8 layer to export: use fp8kit.checkpoint.quantize on its files
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a torch.nn.Module; got {type(model).__name__}")
    model = unwrapped(model)
    trained = _trained(model)
    with tempfile.TemporaryDirectory() as folder:
        saved = memory_source(model, Path(folder))
        prepared = prepare_trained(
            saved,
            type(model).__name__,
            trained,
            out,
            dialect,
            weights_only,
            skip=skip,
            include=include,
            rehearse=rehearse,
            force=force,
        )
        summary = prepared.write(dry_run=dry_run, overwrite=overwrite, progress=progress)
    size = sum(tensor.nbytes for tensor in saved.source.tensors.values())
    return dataclasses.replace(summary, source_bytes=size)


def _trained(model: nn.Module) -> tuple[Recipe, dict[str, float]]:
    """The recipe, and each FP8 weight's delayed amax or 0, by its name in `state_dict`."""
    recipes, peaks = [], {}
    for name, module in model.named_modules():
        prefix = f"{plain_name(name)}.".lstrip(".")
        if isinstance(module, Linear) and module.recipe.weight:
            recipes.append(module.recipe)
            peaks[f"{prefix}weight"] = (
                float(module._history.peaks[WEIGHT]) if module._history else 0.0
            )
        elif (recipe := experts.recipe_in(module)) and recipe.weight:
            recipes.append(recipe)
            peaks |= {prefix + stack: 0.0 for stack, p in module.named_parameters() if p.dim() == 3}
    if not recipes:
        raise ValueError(
            "the model has no FP8 layer to export: use fp8kit.checkpoint.quantize on its files"
        )
    if len({(each.weight, each.weight_rounding, each.input is None) for each in recipes}) > 1:
        raise ValueError("a checkpoint declares one scheme, and the layers' recipes differ")
    if recipes[0].weight_rounding == "stochastic":
        raise ValueError("weights that round stochastically have no codes of their own to export")
    r = recipes[0]

    def q(peak, weight, amax):
        scheme = unpacked_scheme(r.weight)
        shared = {}
        if scheme.block is None or scheme.tensor_scale:
            top = quantize(np.array([max(amax, peak)]), scheme)
            shared = (
                {"tensor_scale": top.tensor_scale} if scheme.tensor_scale else {"scale": top.scale}
            )
        return quantize(weight, scheme, rounding=r.weight_rounding, **shared)

    import functools

    return {n: TrainedLayer(r.weight, r.input, functools.partial(q, p)) for n, p in peaks.items()}
