"""`convert`: the same values under another dialect's names."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit._spec.scheme import scale_type, scheme_of, unpacked_scheme
from fp8kit.checkpoint._checks import fp4_values
from fp8kit.checkpoint._checks.values import require_finite_scales
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._dialects.registry import MODEL_CONFIG_KEYS, WRITERS, Dialect, writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, load, planned
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan
from fp8kit.checkpoint._planning.recode import FP8_BLOCKS, Copy, Expand
from fp8kit.checkpoint._results import CheckpointError, Finding, Summary, faults_in, verdict_of
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.dequantization import plan_dequantization
from fp8kit.checkpoint._writing.evidence import Evidence
from fp8kit.checkpoint._writing.output import assemble, out_path, require_fit
from fp8kit.checkpoint._writing.produce import steps_for_layer
from fp8kit.checkpoint._writing.run import Progress, run
from fp8kit.checkpoint._writing.steps import Step


def convert(
    source: PathLike,
    out: PathLike,
    *,
    dialect: Dialect,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
    copy: str | Sequence[str] = (),
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write an FP8 checkpoint in another dialect, with the same codes and the same scale values.

    Scales are renamed and reshaped, and widened where the dialect wants float32. MXFP4 becomes FP8
    blocks in the fp8 dialect, for cards without FP4. If the dialect cannot hold the values, or the
    result would load wrongly, `CheckpointError` is raised; `force` overrides the second only. The
    other arguments are as for `quantize`.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     weight = fp8kit.quantize([[896.0, 3.0]], "tensor")
    ...     checkpoint.save(f"{folder}/a.safetensors", {"fc.weight": weight})
    ...     convert(f"{folder}/a.safetensors", f"{folder}/b.safetensors", dialect="comfyui").changed
    ('fc.weight',)
    """
    require_choice("dialect", dialect, get_args(Dialect))
    target = out_path(out)
    parsed = parse(load(Location(source, revision, subfolder, file, copy))).require_values()
    writer, bad_scales = WRITERS[dialect], require_finite_scales(parsed)
    require_fit(writer, target)
    gate.inspect_source(parsed)
    try:
        steps, plan, review = _convert(parsed, writer)
    except _CannotHoldError as error:
        raise CheckpointError(f"{error}. {gate.advice(_ways_out(parsed))}") from None
    if (faults := faults_in(bad_scales) + review.faults) and not force:
        raise gate.refusal(faults, _ways_out(parsed))
    findings = [
        *bad_scales,
        *_losses(parsed, plan, writer),
        *review.warnings(_ways_out(parsed, True)),
    ]
    if writer.fuses:  # the result has no values yet, so the source's stand in
        findings += fp4_values.scan(parsed)
    # The gate saw only headers, and some of these findings are of values.
    failing = {name for name in review.verdicts if verdict_of(name, findings) == "fails"}
    evidence = Evidence(review.verdicts | dict.fromkeys(failing, "fails"))
    settings = {"command": "convert", "dialect": dialect}
    output = assemble(
        parsed.source,
        target,
        writer,
        settings,
        steps,
        review.config,
        plan.layers,
        {},
        force,
        evidence,
    )
    return run(
        output,
        findings,
        dry_run=dry_run,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=progress,
    )


class _CannotHoldError(CheckpointError):
    """A dialect has no form with a layer's values."""


class _Conversion(NamedTuple):
    """The steps for each of the source's tensors, their plan, and what the gate finds."""

    steps: list[tuple[FileTensor, list[Step]]]
    plan: Plan
    review: gate.Review


def _convert(parsed: ParsedCheckpoint, writer: Writer) -> _Conversion:
    source, plain, stored = parsed.source, dict(parsed.plain), dict(parsed.layers)
    for tensor in parsed.unscaled:
        if structure.role_of(tensor, source) == "linear":
            stored[tensor.name] = Layer.unscaled(plain.pop(tensor.name))
    if not stored:
        raise CheckpointError(f"{source.path} has no FP8 layer to convert: use `fp8kit quantize`")
    wanted = {name: _as_written(layer, writer) for name, layer in stored.items()}
    first = next(iter(wanted.values()))
    for layer in wanted.values():
        if obstacle := _obstacle(layer, first, writer):
            raise _CannotHoldError(f"{layer.weight.name}: {obstacle}")

    cache = _cache_steps(parsed, writer)
    layers = {name: _layer_plan(stored[name], wanted[name], writer) for name in stored}
    tensors = plain | {name: layer.weight for name, layer in layers.items()}
    scales = {step.result.name: step.source for steps in cache.values() for step in steps}
    plan = Plan(dataclasses.replace(source, tensors=tensors), layers, cache=scales)

    def steps_for(name: str) -> list[Step]:
        if name in cache:
            return cache[name]
        if name in layers:
            is_fp4 = stored[name].kind in FP4_KINDS
            layer = layers[name]
            return (
                steps_for_layer(layer, writer) if is_fp4 else _renaming(stored[name], layer, writer)
            )
        tensor = plain[name]
        if isinstance(tensor.element, Format):  # bfloat16 holds every value of every stored format
            return [Step(tensor, planned(name, "bfloat16", tensor.shape))]
        return [Step(tensor, tensor)]

    if quantization := writer.config(plan):
        quantization |= _extra_config(parsed, writer)
    config = quantization and source.config_with(quantization)
    if config and any(_expands(layer, writer) for layer in stored.values()):
        config = {key: value for key, value in config.items() if key not in MODEL_CONFIG_KEYS}
    names = tensors.keys() | cache.keys()
    steps = [(tensor, steps_for(name)) for name, tensor in source.tensors.items() if name in names]
    results = (result for _, made in steps for step in made for result in step.results)
    return _Conversion(steps, plan, gate.review(source, results, config, writer))


def _as_written(layer: Layer, writer: Writer) -> Layer:
    """A layer with the scheme and the kind of activations that the dialect gives it."""
    if _expands(layer, writer):
        return layer._replace(scheme=FP8_BLOCKS, activations="dynamic", input_scheme=None)
    return layer._replace(activations=writer.activations(layer.activations, layer.kind))


def _layer_plan(stored: Layer, wanted: Layer, writer: Writer) -> LayerPlan:
    """Scales keep their type where the dialect has it, and otherwise widen to float32."""
    scheme, element = wanted.scheme, stored.scale.element
    if wanted.kind in FP4_KINDS:
        scheme = unpacked_scheme(scheme_of(wanted.kind))
    elif wanted.kind != "mxfp8" and (
        scale_type(scheme).powers_of_two or writer.scale_type(element) != element
    ):
        scheme = dataclasses.replace(scheme, scale_format="float32", scale_rule="ceil")
    inputs = writer.input_rule(scheme, wanted._replace(scheme=scheme).input_rule())
    values = Expand(stored) if _expands(stored, writer) else Copy(stored)
    return LayerPlan(stored.weight, scheme, inputs, values, packed=wanted.kind in FP4_KINDS)


def _expands(layer: Layer, writer: Writer) -> bool:
    """Whether MXFP4 goes into a dialect that has only FP8 blocks to hold it."""
    return layer.kind == "mxfp4" and layer.kind not in writer.kinds and "block" in writer.kinds


def _cache_steps(parsed: ParsedCheckpoint, writer: Writer) -> dict[str, list[Step]]:
    """By the source's names. A config declares them for all layers, so all go along or none."""
    scales, steps = parsed.keys_and_values, defaultdict(list)
    keys = (name for name in parsed.source.tensors if name.endswith(".k_proj.weight"))
    attentions = (key.removesuffix(".k_proj.weight") for key in keys if not structure.tower_of(key))
    if not all(f"{module}.{x}_scale" in scales for module in attentions for x in "kv"):
        return {}
    for name, scale in scales.items():
        if scale.element not in FLOATS or not (stored := writer.cache_scale(name, scale)):
            return {}
        steps[scale.name].append(Step(scale, stored))
    return dict(steps)


def _extra_config(parsed: ParsedCheckpoint, writer: Writer) -> dict[str, Any]:
    """Within a dialect, every field goes along."""
    extras = dict(parsed.declaration.extras)
    schemes = [layer.scheme for layer in parsed.layers.values()]
    same = parsed.dialect == writer.name
    return (extras if same else {}) | (writer.extra_config(schemes, extras) if schemes else {})


def _obstacle(layer: Layer, first: Layer, writer: Writer) -> str | None:
    """Why a dialect cannot hold a layer as it is."""
    weight, kind, block = layer.weight, layer.kind, layer.scheme.block
    if weight.module == weight.name or not (writer.one_file or len(weight.shape) == 2):
        return f"the {writer.name} dialect scales only matrices named *.weight"
    if kind in FP4_KINDS and kind in writer.kinds:
        if misfit := writer.misfit(weight, layer.scheme):
            return f"in the {writer.name} dialect, {misfit}"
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
    alike = (kind, block, layer.activations) == (first.kind, first.scheme.block, first.activations)
    if not (alike or writer.one_file):
        return f"it is scaled differently from {first.weight.name}"
    if layer.activations == "static" and (layer.input_scale is None or layer.input_scale.size != 1):
        return "its activations are static, and it lacks the one input scale"
    if kind == "nvfp4" and layer.divides != writer.packed.divides:
        inputs = layer.input_scale if layer.activations == "static" else None
        for scale in filter(None, (layer.tensor_scale, inputs)):
            if not 2.0**-128 < abs(layer.multiplier(scale)) < 2.0**128:
                return f"{scale.name} has no reciprocal in float32"
    return None


def _renaming(stored: Layer, layer: LayerPlan, writer: Writer) -> list[Step]:
    """The steps that copy an FP8 layer's tensors, under the dialect's names and types."""
    scale = stored.scale._replace(element="uint8") if stored.kind == "mxfp8" else stored.scale
    parts = writer.parts(layer)
    steps = [Step(layer.weight, parts.codes), Step(scale, parts.scale)]
    if (given := stored.input_scale) and (place := parts.input_scale):
        element = writer.scale_type(given.element if given.element in FLOATS else "float32")
        steps.append(Step(given, planned(place.name, element, place.shape)))
    return steps + [Step(marker, marker) for marker in parts.markers]


def _losses(parsed: ParsedCheckpoint, plan: Plan, writer: Writer) -> Iterator[Finding]:
    """What the result says differently from the source, although its weights are the same."""
    written, carried = _extra_config(parsed, writer), _cache_steps(parsed, writer)
    for key in (key for key in parsed.declaration.extras if key not in written):
        if not (
            key == "scale_fmt" and all(each.kind == "mxfp8" for each in parsed.layers.values())
        ):
            cause = f"the {writer.name} dialect has no field {key}, so it is not carried over"
            remedy = "Serve the source if your loader needs it"
            yield Finding("field-dropped", key, cause, remedy, "warning")
    for scale in (scale for scale in parsed.cache_scales if scale.name not in carried):
        cause = "this scale for the attention cache is not carried over"
        remedy = "Leave the cache unquantized, or serve the source"
        yield Finding("cache-scale-dropped", scale.name, cause, remedy, "warning")
    for name, layer in parsed.layers.items():
        if layer.tensor_scale and layer.divides != writer.packed.divides:
            exact = layer.multiplier(layer.tensor_scale)
            stored = float(np.float32(exact if layer.divides else 1 / exact))
            if change := abs((stored / exact if layer.divides else stored * exact) - 1):
                cause = (
                    f"{writer.name} stores the reciprocal of this tensor scale, which rounds "
                    f"it by {change:.0e} of its size"
                )
                remedy = "Nothing needs doing: that is far below the rounding of bfloat16"
                yield Finding(
                    "tensor-scale-rounded", layer.tensor_scale.name, cause, remedy, "warning"
                )
        if layer.activations == "none" and not writer.weights_only:
            cause = f"{writer.name} cannot say weights-only, so GPUs will quantize activations too"
            remedy = f"Use `dialect={writers(one_file=False)[0].name!r}` to prevent that"
            yield Finding("activations-changed", name, cause, remedy, "warning")
        elif (declared := writer.activations(layer.activations, layer.kind)) != layer.activations:
            now = "stay unquantized" if declared == "none" else f"are {declared}"
            cause = f"its activations were {layer.activations}, and in the result they {now}"
            remedy = "Nothing needs doing, though the model may run more slowly"
            yield Finding("activations-changed", name, cause, remedy, "warning")
        elif (inputs := plan.layers[name].inputs) and not _same_inputs(layer, inputs):
            cause = f"its inputs were declared with {layer.input_scheme}, and are {inputs.scheme}"
            remedy = "Serve the source if your loader follows that declaration"
            yield Finding("activations-changed", name, cause, remedy, "warning")


def _same_inputs(layer: Layer, declared: InputRule) -> bool:
    """Whether the result declares the scheme that the source gave a layer's input, if any."""
    return layer.input_scheme in (None, declared.scheme)


def _ways_out(parsed: ParsedCheckpoint, everywhere: bool = False) -> Iterator[str]:
    """The dialects for a folder, and the plain form, in which this checkpoint passes the gate.

    With `everywhere`, only the dialects in which it loads in every loader.
    """
    for writer in writers(one_file=False):
        with contextlib.suppress(CheckpointError):
            review = _convert(parsed, writer).review
            if review.loads_everywhere if everywhere else not review.faults:
                yield f"use {as_keywords({'dialect': writer.name})}"
    if not everywhere and not plan_dequantization(parsed, "bfloat16")[1].faults:
        yield "run `fp8kit dequantize`, which gives a plain model"
