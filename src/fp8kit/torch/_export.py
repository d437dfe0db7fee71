"""`export`: a model that was trained in FP8, as a checkpoint with its layers' own codes."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from torch import nn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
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
    recipe, peaks = _trained(model)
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
        trained = {name: peaks[place] for name, place in places.items() if place in peaks}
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
        producer = _OwnCodes(
            unpacked_scheme(recipe.weight), recipe.weight_rounding, trained, places
        )
        findings = prepared.findings + _fused_layers(assignment.layers, places, force)
        wide = {name: why for name, why in assignment.skipped.items() if name in trained}
        wide |= dict.fromkeys(peaks.keys() - places.values(), "it is saved under another name")
        remedy = "Name it in `convert`'s skip, so that training sees what is served"
        for name, why in sorted(wide.items()):
            cause = f"it was trained in FP8, and is stored wide ({why})"
            findings.append(Finding("stored-wide", name, cause, remedy, "warning"))
        summary = prepared._replace(findings=findings).write(
            producer, dry_run=dry_run, overwrite=overwrite, progress=progress
        )
    return dataclasses.replace(summary, source_bytes=sum(t.nbytes for t in source.tensors.values()))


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
    return recipes[0], peaks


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
    """Quantizes as the layers do. `peaks` has each weight's delayed amax, or 0."""

    scheme: Scheme
    rounding: Any
    peaks: Mapping[str, float]
    places: Mapping[str, str]
    name: str = "trained"

    def produce(self, layer: AssignedLayer) -> Iterator[Callable[[], Produced]]:
        yield lambda: self._quantize(layer)

    def _quantize(self, layer: AssignedLayer) -> Produced:
        weight, scheme = layer.read(), self.scheme
        shared: dict[str, Any] = {}
        if not np.isfinite(weight).all():
            raise not_finite(layer.weight)
        if scheme.block is None or scheme.tensor_scale:
            together = layer.peers if _is_one_expert(layer, self.places) else (layer.weight,)
            amax = max(np.abs(layer._replace(weight=each).read()).max() for each in together)
            top = quantize(np.array([max(amax, self.peaks.get(layer.weight.name, 0))]), scheme)
            shared = (
                {"tensor_scale": top.tensor_scale} if scheme.tensor_scale else {"scale": top.scale}
            )
        scaled: ScaledArray = quantize(weight, scheme, rounding=self.rounding, **shared)
        error, norm = (
            float(np.square(x, dtype=float).sum()) for x in (dequantize(scaled) - weight, weight)
        )
        if layer.scheme != scheme:  # the tensor's one scale is stored for each row
            rows = np.repeat(scaled.scale, len(weight), 0)
            scaled = ScaledArray(scaled.data, rows, layer.scheme)
        return Produced(scaled, squares=(error, norm))
