"""Puts what a checkpoint stores into a dialect, with the same values."""

import dataclasses
from collections.abc import Collection, Iterator

from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import scale_type, scheme_of, unpacked_scheme
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, numbers
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._plan import LayerPlan, Plan
from fp8kit.checkpoint._planning.recode import FP8_BLOCKS, Copy, Expand
from fp8kit.checkpoint._results import Finding


def as_written(layer: Layer, writer: Writer) -> Layer:
    """A layer with the scheme and the kind of activations that the dialect gives it."""
    if expands(layer, writer):
        return layer._replace(scheme=FP8_BLOCKS, activations="dynamic", input_scheme=None)
    return layer._replace(activations=writer.activations(layer.activations, layer.kind))


def in_dialect(layer: LayerPlan, stored: Layer, writer: Writer) -> LayerPlan:
    """A stored layer's plan, to be written. Scales keep their type if they can, and else widen."""
    wanted = as_written(stored, writer)
    scheme, element = wanted.scheme, stored.scale.element
    if wanted.kind in FP4_KINDS:
        scheme = unpacked_scheme(scheme_of(wanted.kind))
    elif wanted.kind != "mxfp8" and (
        scale_type(scheme).powers_of_two or writer.scale_type(element) != element
    ):
        scheme = dataclasses.replace(scheme, scale_format="float32", scale_rule="ceil")
    if structure.experts_of(stored.weight.module) and wanted.kind in ("tensor", "channel"):
        wanted = wanted._replace(input_scheme=None)  # vLLM takes only the usual one for experts
    inputs = writer.input_rule(scheme, wanted._replace(scheme=scheme).input_rule())
    values = Expand(stored) if expands(stored, writer) else Copy(stored, in_tiles=True)
    packed = wanted.kind in FP4_KINDS
    return layer._replace(scheme=scheme, inputs=inputs, values=values, packed=packed)


def expands(layer: Layer, writer: Writer) -> bool:
    """Whether MXFP4 goes into a dialect that has only FP8 blocks to hold it."""
    return layer.kind == "mxfp4" and layer.kind not in writer.kinds and "block" in writer.kinds


def obstacle(layer: Layer, writer: Writer) -> str | None:
    """Why a dialect cannot hold a layer as it is."""
    weight, kind, block = layer.weight, layer.kind, layer.scheme.block
    if weight.module == weight.name or not (writer.one_file or len(weight.shape) == 2):
        return f"the {writer.name} dialect scales only matrices named *.weight"
    if not weight.size:
        return "it is empty"
    if kind in writer.kinds and (misfit := writer.misfit(weight, layer.scheme)):
        return f"in the {writer.name} dialect, {misfit}"
    if kind in FP4_KINDS and kind in writer.kinds:
        if layer.fp8_inputs and layer.activations != "none":
            return f"fp8kit writes no FP4 with FP8 activations in {writer.name}"
    elif scale_type(layer.scheme).is_narrow and kind not in FP4_KINDS:
        return f"no dialect has {layer.scheme!r}, so the values would change"
    elif layer.scheme.format.name not in writer.formats and kind not in FP4_KINDS:
        return f"the {writer.name} dialect has no {layer.scheme.format}"
    if kind == "block" and not (block and len(block) == 2 and min(block) > 0):
        return f"no dialect has {layer.scheme!r}, so the values would change"
    if kind not in writer.kinds:
        return f"the {writer.name} dialect has no {kind} scales, so the values would change"
    if layer.activations == "static" and (layer.input_scale is None or layer.input_scale.size != 1):
        return "its activations are static, and it lacks the one input scale"
    if kind == "nvfp4" and layer.divides != writer.packed.divides:
        inputs = layer.input_scale if layer.activations == "static" else None
        for scale in filter(None, (layer.tensor_scale, inputs)):
            if not 2.0**-128 < abs(layer.multiplier(scale)) < 2.0**128:
                return f"{scale.name} has no reciprocal in float32"
    return None


def cache_scales(parsed: ParsedCheckpoint, writer: Writer) -> dict[str, FileTensor]:
    """For a plan's `cache`. A config declares them for all layers, so all go along or none."""
    scales, kept = parsed.keys_and_values, {}
    keys = (name for name in parsed.source.tensors if name.endswith(".k_proj.weight"))
    attentions = (key.removesuffix(".k_proj.weight") for key in keys if not structure.tower_of(key))
    if not all(f"{module}.{x}_scale" in scales for module in attentions for x in "kv"):
        return {}
    for name, scale in scales.items():
        if scale.element not in FLOATS or not (stored := writer.cache_scale(name, scale)):
            return {}
        words = scale.read()
        words = words if stored.element == scale.element else numbers.widen(words, scale.element)
        kept[name] = stored._replace(content=words.tobytes(), path=scale.path)
    return kept


def dropped(parsed: ParsedCheckpoint, plan: Plan, fields: Collection[str]) -> Iterator[Finding]:
    """The source's settings that are not among `fields`, and its cache scales that a plan lacks."""
    for key in (key for key in parsed.declaration.extras if key not in fields):
        if not (
            key == "scale_fmt" and all(each.kind == "mxfp8" for each in parsed.layers.values())
        ):
            cause = f"the result's config has no field {key}, so it is not carried over"
            remedy = "Serve the source if your loader needs it"
            yield Finding("field-dropped", key, cause, remedy, "warning")
    carried = {scale.name for name, scale in parsed.keys_and_values.items() if name in plan.cache}
    for scale in (scale for scale in parsed.cache_scales if scale.name not in carried):
        cause = "this scale for the attention cache is not carried over"
        remedy = "Leave the cache unquantized, or serve the source"
        yield Finding("cache-scale-dropped", scale.name, cause, remedy, "warning")
