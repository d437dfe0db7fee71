"""`convert`: the same values under another dialect's names."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import numpy as np

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_choice
from fp8kit._spec.scheme import Scheme, Shape
from fp8kit.checkpoint import _layers, _plan, _structure, _values
from fp8kit.checkpoint._dialects import WRITERS, Dialect
from fp8kit.checkpoint._dialects.declaration import Form, Writer
from fp8kit.checkpoint._layers import E8M0, Layer, Reading
from fp8kit.checkpoint._paths import PathLike
from fp8kit.checkpoint._results import CheckpointError, Finding, Summary, refusal
from fp8kit.checkpoint._run import Progress, run
from fp8kit.checkpoint._safetensors import Stored, planned
from fp8kit.checkpoint._source import load
from fp8kit.checkpoint._steps import Step

_REQUANTIZE = "use `fp8kit dequantize` and then `fp8kit quantize`, which rounds again"


def convert(
    source: PathLike,
    out: PathLike,
    *,
    dialect: Dialect,
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write an FP8 checkpoint in another dialect, with the same codes and the same scale values.

    Scales are renamed and reshaped, and widened where the dialect wants float32. If the dialect
    cannot hold the values, or the result would load wrongly, `CheckpointError` is raised; `force`
    overrides the second only. The other arguments are as for `quantize`.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     weight = fp8kit.quantize([[896.0, 3.0]], "tensor")
    ...     checkpoint.save(f"{folder}/a.safetensors", {"fc.weight": weight})
    ...     convert(f"{folder}/a.safetensors", f"{folder}/b.safetensors", dialect="comfyui").changed
    ('fc.weight',)
    """
    require_choice("dialect", dialect, get_args(Dialect))
    target = _plan.out_path(out)
    reading = _layers.read(load(source)).require_values()
    plan = _make_plan(reading, target, WRITERS[dialect])
    findings = [*_values.require_finite_scales(reading), *_losses(reading, dialect), *plan.review()]
    if not force and (faults := [finding for finding in findings if finding.severity == "fault"]):
        working = " or ".join(f"--dialect {name}" for name in _alternatives(reading, target))
        advice = (
            f"Use {working}" if working else "`fp8kit dequantize` gives a checkpoint that loads"
        )
        raise refusal(faults, advice)
    return run(
        plan, findings, dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )


def _make_plan(reading: Reading, out: Path, writer: Writer) -> _plan.Plan:
    source, layers, plain = reading.source, dict(reading.layers), dict(reading.plain)
    for tensor in reading.unscaled:
        if _structure.role_of(tensor, source) == "linear":
            one = planned("", "float32", (1, 1), np.float32(1).tobytes())
            scheme, form = Scheme(tensor.element), Form(None, "none")
            layers[tensor.name] = Layer(plain.pop(tensor.name), one, scheme, form, "")
    if not layers:
        raise CheckpointError(f"{source.path} has no FP8 layer to convert: use `fp8kit quantize`")
    first = next(iter(layers.values()))
    for layer in layers.values():
        if obstacle := _obstacle(layer, first, writer):
            raise CheckpointError(f"{layer.weight.name}: {obstacle}")

    def steps_for(name: str) -> list[Step]:
        if name in layers:
            return _layer_steps(layers[name], writer)
        tensor = plain[name]
        if isinstance(tensor.element, Format):  # bfloat16 holds every value of every stored format
            return [Step(tensor, planned(name, "bfloat16", tensor.shape))]
        return [Step(tensor, tensor)]

    modules = [layer.weight.module for layer in layers.values()]
    quantization = writer.config(first.form, modules, _plan.skip_list(source, plain.values()))
    return _plan.assemble(
        source,
        out,
        writer.name,
        {"command": "convert", "dialect": writer.name},
        ((t, steps_for(n)) for n, t in source.tensors.items() if n in layers or n in plain),
        _plan.configured(source, quantization),
        layers,
        {},
    )


def _obstacle(layer: Layer, first: Layer, writer: Writer) -> str | None:
    """Why a dialect cannot hold a layer as it is."""
    form, comfy = layer.form, writer.name == "comfyui"
    if layer.weight.module == layer.weight.name or not (comfy or len(layer.weight.shape) == 2):
        return f"the {writer.name} dialect scales only matrices named *.weight: {_REQUANTIZE}"
    if layer.scheme.format.name not in ("float8_e4m3fn", "float8_e5m2")[: 1 + comfy]:
        return f"the {writer.name} dialect has no {layer.scheme.format}: {_REQUANTIZE}"
    sized = form.block is not None and len(form.block) == 2 and min(form.block) > 0
    if (form.kind == "block" and not sized) or (
        form.kind == "mxfp8" and layer.scale.element != E8M0
    ):
        return f"no dialect has {layer.scheme!r}, so the values would change: {_REQUANTIZE}"
    if form.kind not in writer.kinds:
        others = " or ".join(name for name, other in WRITERS.items() if form.kind in other.kinds)
        return (
            f"the {writer.name} dialect has no {form.kind} scales, so the values would change: "
            f"use --dialect {others}, or else {_REQUANTIZE}"
        )
    if form != first.form and not comfy:
        return f"it is scaled differently from {first.weight.name}: {_REQUANTIZE}"
    if form.activations == "static" and (layer.input_scale is None or layer.input_scale.size != 1):
        return f"its activations are static, and it lacks the one input scale: {_REQUANTIZE}"
    return None


def _layer_steps(layer: Layer, writer: Writer) -> list[Step]:
    module, form = layer.weight.module, layer.form

    def renamed(scale: Stored, name: str, shape: Shape) -> Step:
        element: Element = scale.element
        if form.kind == "mxfp8" and element == E8M0:
            scale, element = scale._replace(element="uint8"), "uint8"
        elif element == E8M0 or writer.scale_type(element) != element:
            element = "float32"
        return Step(scale, planned(f"{module}.{name}", element, shape))

    shape = layer.scale.shape if form.block else writer.scalar_shape
    steps = [Step(layer.weight, layer.weight), renamed(layer.scale, writer.scale_name(form), shape)]
    if layer.input_scale and form.activations == "static":
        steps.append(renamed(layer.input_scale, writer.input_scale_name, writer.scalar_shape))
    return steps + [Step(m, m) for m in writer.markers(module, layer.scheme.format, form)]


def _losses(reading: Reading, dialect: str) -> Iterator[Finding]:
    """What the result says differently from the source, although its weights are the same."""
    for scale in reading.cache_scales:
        cause = "this scale for the attention cache is not carried over"
        remedy = "Leave the cache unquantized, or serve the source"
        yield Finding("cache-scale-dropped", scale.name, cause, remedy, "warning")
    for name, layer in reading.layers.items():
        if dialect == "fp8" and layer.form.activations == "none":
            cause = "the fp8 dialect cannot say weights-only, so GPUs will quantize activations too"
            remedy = "Use --dialect compressed-tensors to prevent that"
            yield Finding("activations-changed", name, cause, remedy, "warning")


def _alternatives(reading: Reading, out: Path) -> Iterator[str]:
    for name in ("compressed-tensors", "fp8"):
        try:
            findings = _make_plan(reading, out, WRITERS[name]).review()
        except CheckpointError:
            continue
        if all(finding.severity != "fault" for finding in findings):
            yield name
