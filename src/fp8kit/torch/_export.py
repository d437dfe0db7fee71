"""`export`: a model that was trained in FP8, as a checkpoint with its layers' own codes."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import nn

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint import Summary
from fp8kit.checkpoint._planning import Dialect, PathLike, TrainedLayer, prepare_trained
from fp8kit.torch._memory_source import memory_source, unwrapped
from fp8kit.torch._training.trained import trained_weights

# The findings which mean that the checkpoint does not compute what was trained.
_NOT_AS_TRAINED = "stored-wide", "activations-changed", "rounded-again"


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
    with tempfile.TemporaryDirectory() as folder:
        saved = memory_source(model, Path(folder))
        prepared = prepare_trained(
            saved,
            type(model).__name__,
            _trained(model),
            out,
            dialect,
            weights_only,
            skip=skip,
            include=include,
            rehearse=rehearse,
            force=force,
        )
        summary = prepared.write(dry_run=dry_run, overwrite=overwrite, progress=progress)
    for finding in summary.warnings:
        if finding.code in _NOT_AS_TRAINED:
            names = and_more([finding.tensor, *finding.others])
            warnings.warn(f"{names}: {finding.cause}. {finding.remedy}", stacklevel=2)
    size = sum(tensor.nbytes for tensor in saved.source.tensors.values())
    return dataclasses.replace(summary, source_bytes=size)


def _trained(model: nn.Module) -> dict[str, TrainedLayer]:
    """The quantized weights, each with the schemes of its own recipe."""
    layers = {}
    for name, weight in trained_weights(model).items():
        if weight.recipe.weight_rounding == "stochastic":
            raise ValueError(
                "weights that round stochastically have no codes of their own to export"
            )
        assert weight.recipe.weight is not None
        schemes = weight.recipe.weight, weight.recipe.input
        layers[name] = TrainedLayer(
            *schemes, weight.quantize, weight.weight_amax, weight.input_amax
        )
    if not layers:
        raise ValueError(
            "the model has no FP8 layer to export: use fp8kit.checkpoint.quantize on its files"
        )
    return layers
