"""`export`: a model that was trained in FP8, as a checkpoint with its layers' own codes."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from torch import nn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.messages import and_more
from fp8kit._spec.recipe import Recipe
from fp8kit._spec.scheme import Scheme, unpacked_scheme
from fp8kit.checkpoint import CheckpointError, Finding, Summary
from fp8kit.checkpoint._dialects.registry import WRITERS, writers
from fp8kit.checkpoint._files import PathLike
from fp8kit.checkpoint._writing.assignment import AssignedLayer
from fp8kit.checkpoint._writing.nearest import not_finite
from fp8kit.checkpoint._writing.plan import is_one_file
from fp8kit.checkpoint._writing.producer import Produced
from fp8kit.checkpoint._writing.quantization import Dialect, SchemeName, prepare
from fp8kit.torch._memory_source import memory_source, unwrapped
from fp8kit.torch._training.trained import TrainedWeight, trained_weights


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
    weights = trained_weights(model)
    recipe = _common_recipe([weight.recipe for weight in weights.values()])
    assert recipe.weight is not None
    kind = _kind(recipe.weight)
    with tempfile.TemporaryDirectory() as folder:
        source, places = memory_source(model, Path(folder))
        fits_one_file = is_one_file(Path(out)) and kind in WRITERS["comfyui"].kinds
        if source.config is None and not fits_one_file:
            raise CheckpointError(
                f"a {type(model).__name__} is no model of transformers, and has no config.json. So "
                "it needs one .safetensors file, which takes 'tensor' or 'nvfp4' weights"
            )
        trained = {name: weights[place] for name, place in places.items() if place in weights}
        prepared = prepare(
            source,
            out,
            scheme=_stored_kind(kind, dialect, Path(out)),
            dialect=dialect,
            skip=skip,
            include=include,
            untrained=sorted(places.keys() - trained.keys()),
            is_trained=True,
            activations="none" if weights_only or not recipe.input else "dynamic",
            rehearse=rehearse,
            force=force,
        )
        assignment = prepared.assignment
        producer = _OwnCodes(trained, places)
        findings = prepared.findings + _fused_layers(assignment.layers, places, force)
        wide = {name: why for name, why in assignment.skipped.items() if name in trained}
        wide |= dict.fromkeys(weights.keys() - places.values(), "it is saved under another name")
        remedy = "Name it in `convert`'s skip, so that training sees what is served"
        for name, why in sorted(wide.items()):
            cause = f"it was trained in FP8, and is stored wide ({why})"
            findings.append(Finding("stored-wide", name, cause, remedy, "warning"))
        summary = prepared._replace(findings=findings).write(
            producer, dry_run=dry_run, overwrite=overwrite, progress=progress
        )
    return dataclasses.replace(summary, source_bytes=sum(t.nbytes for t in source.tensors.values()))


def _common_recipe(recipes: Sequence[Recipe]) -> Recipe:
    """One of the trained weights' recipes, which must agree in all that a checkpoint declares."""
    if not recipes:
        raise ValueError(
            "the model has no FP8 layer to export: use fp8kit.checkpoint.quantize on its files"
        )
    if len({(each.weight, each.weight_rounding, each.input is None) for each in recipes}) > 1:
        raise ValueError("a checkpoint declares one scheme, and the layers' recipes differ")
    if recipes[0].weight_rounding == "stochastic":
        raise ValueError("weights that round stochastically have no codes of their own to export")
    return recipes[0]


def _kind(scheme: Scheme) -> SchemeName:
    kinds: tuple[SchemeName, ...] = get_args(SchemeName)
    for kind in kinds:
        if unpacked_scheme(Scheme.of(kind)) == unpacked_scheme(scheme):
            return kind
    raise CheckpointError(f"loaders take the weights of {', '.join(kinds)}; got {scheme!r}")


def _stored_kind(kind: SchemeName, dialect: Dialect | None, out: Path) -> SchemeName:
    """Servers round fused layers again to share a tensor's scale, so each row gets a copy of it."""
    writer = WRITERS[dialect] if dialect else writers(one_file=is_one_file(out))[0]
    return "channel" if kind == "tensor" and "channel" in writer.kinds else kind


def _fused_layers(
    layers: Mapping[str, AssignedLayer], places: Mapping[str, str], force: bool
) -> list[Finding]:
    """Training gives each layer its own scale, and servers want one for the layers they join."""
    fused = [
        name
        for name, layer in layers.items()
        if layer.scheme.block is None or layer.scheme.tensor_scale
        if len(layer.peers) > 1 and not _is_one_expert(layer, places)
    ]
    if fused and layers[fused[0]].scheme.tensor_scale and not force:
        raise CheckpointError(
            f"vLLM needs one tensor scale for layers that it fuses, and {and_more(fused)} has its "
            "own: train with 'mxfp4' weights, or pass `force=True` for transformers alone"
        )
    cause = "vLLM and SGLang fuse it with other layers, and then change its values to fit one scale"
    remedy = "Load it in transformers, which keeps them"
    return [Finding("rounded-again", name, cause, remedy, "warning") for name in fused]


def _is_one_expert(layer: AssignedLayer, places: Mapping[str, str]) -> bool:
    """An expert's gate and up matrices are stored apart, and were trained as one."""
    return len({places[peer.name] for peer in layer.peers}) == 1


class _OwnCodes(NamedTuple):
    """Quantizes as the layers do. Both mappings are by a tensor's stored name."""

    trained: Mapping[str, TrainedWeight]
    places: Mapping[str, str]
    name: str = "trained"

    def produce(self, layer: AssignedLayer) -> Iterator[Callable[[], Produced]]:
        yield lambda: self._quantize(layer)

    def _quantize(self, layer: AssignedLayer) -> Produced:
        weight, amax = layer.read(), None
        if not np.isfinite(weight).all():
            raise not_finite(layer.weight)
        if len(layer.peers) > 1 and _is_one_expert(layer, self.places):
            amax = max(np.abs(layer._replace(weight=each).read()).max() for each in layer.peers)
        scaled = self.trained[layer.weight.name].quantize(weight, amax)
        error, norm = (
            float(np.square(x, dtype=float).sum()) for x in (dequantize(scaled) - weight, weight)
        )
        if layer.scheme != scaled.scheme:  # the tensor's one scale is stored for each row
            rows = np.repeat(scaled.scale, len(weight), 0)
            scaled = ScaledArray(scaled.data, rows, layer.scheme)
        return Produced(scaled, squares=(error, norm))
