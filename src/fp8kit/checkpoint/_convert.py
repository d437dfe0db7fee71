"""`convert`: the same values under another dialect's names."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._checks import fp4_values
from fp8kit.checkpoint._checks.values import require_finite_scales
from fp8kit.checkpoint._dialects.declaration import kind_of
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._dialects.registry import MODEL_CONFIG_KEYS, WRITERS, Dialect, writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Location, PathLike, load
from fp8kit.checkpoint._plan import InputRule, Plan
from fp8kit.checkpoint._planning import keeping
from fp8kit.checkpoint._planning.from_checkpoint import linear_layers, plan_of
from fp8kit.checkpoint._planning.widening import with_wide_tables
from fp8kit.checkpoint._results import CheckpointError, Finding, Summary, faults_in, verdict_of
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.dequantization import plan_dequantization
from fp8kit.checkpoint._writing.evidence import Evidence
from fp8kit.checkpoint._writing.output import assemble, out_path, require_fit
from fp8kit.checkpoint._writing.produce import steps_for_plan
from fp8kit.checkpoint._writing.run import Progress, run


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
    """Write an FP8 or FP4 checkpoint in another dialect, with the same codes and scale values.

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
    parsed = parse(load(Location(source, revision, subfolder, file, copy))).require_model()
    writer, bad_scales = WRITERS[dialect], require_finite_scales(parsed)
    require_fit(writer, target)
    gate.inspect_source(parsed)
    parsed = parsed if writer.one_file else with_wide_tables(parsed)
    try:
        plan, review = _convert(parsed, writer)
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
    steps = steps_for_plan(plan, writer)
    kinds = {name: kind_of(layer.scheme) for name, layer in plan.layers.items()}
    output = assemble(
        parsed.source, target, writer, settings, steps, review.config, kinds, {}, force, evidence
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
    """A plan in a dialect, and what the gate finds."""

    plan: Plan
    review: gate.Review


def _convert(parsed: ParsedCheckpoint, writer: Writer) -> _Conversion:
    source, stored = parsed.source, linear_layers(parsed)
    if not stored:
        raise CheckpointError(
            f"{source.path} has no quantized layer to convert: use `fp8kit quantize`"
        )
    wanted = [keeping.as_written(layer, writer) for layer in stored.values()]
    for layer in wanted:
        if obstacle := keeping.obstacle(layer, writer) or _unlike(layer, wanted[0], writer):
            raise _CannotHoldError(f"{layer.weight.name}: {obstacle}")
    plan = plan_of(parsed, stored, keeping.cache_scales(parsed, writer))
    plan = plan.with_layers(lambda x: keeping.in_dialect(x, stored[x.weight.name], writer))

    if quantization := writer.config(plan):
        quantization |= _extra_config(parsed, writer)
    config = quantization and source.config_with(quantization)
    expands = any(keeping.expands(layer, writer) for layer in stored.values())
    stale = MODEL_CONFIG_KEYS if expands else parsed.declaration.config_keys
    config = config and {key: value for key, value in config.items() if key not in stale}
    return _Conversion(plan, gate.review(source, writer.tensors(plan), config, writer))


def _unlike(layer: Layer, first: Layer, writer: Writer) -> str | None:
    """Why a dialect that has one scheme for all layers cannot hold both of these."""
    forms = {(each.kind, each.scheme.block, each.activations) for each in (layer, first)}
    is_held = writer.mixes or len(forms) == 1
    return None if is_held else f"it is scaled differently from {first.weight.name}"


def _extra_config(parsed: ParsedCheckpoint, writer: Writer) -> dict[str, Any]:
    """Within a dialect, every field goes along."""
    extras = dict(parsed.declaration.extras)
    schemes = [layer.scheme for layer in parsed.layers.values()]
    same = parsed.dialect == writer.name
    return (extras if same else {}) | (writer.extra_config(schemes, extras) if schemes else {})


def _losses(parsed: ParsedCheckpoint, plan: Plan, writer: Writer) -> Iterator[Finding]:
    """What the result says differently from the source, although its weights are the same."""
    yield from keeping.dropped(parsed, plan, _extra_config(parsed, writer))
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
            cause = f"its inputs were declared as {_in_words(layer.input_scheme)}, and are "
            cause += _in_words(inputs.scheme)
            remedy = "Serve the source if your loader follows that declaration"
            yield Finding("activations-changed", name, cause, remedy, "warning")


def _same_inputs(layer: Layer, declared: InputRule) -> bool:
    """Whether the result declares the scheme that the source gave a layer's input, if any."""
    return layer.input_scheme in (None, declared.scheme)


def _ways_out(parsed: ParsedCheckpoint, everywhere: bool = False) -> Iterator[str]:
    """The dialects for a folder, and the plain form, in which this checkpoint passes the gate.

    With `everywhere`, only the dialects in which it loads in every loader.
    """
    for writer in writers(one_file=False, model=parsed.source):
        with contextlib.suppress(CheckpointError):
            review = _convert(parsed, writer).review
            if review.loads_everywhere if everywhere else not review.faults:
                yield f"use {as_keywords({'dialect': writer.name})}"
    if not everywhere and not plan_dequantization(parsed, "bfloat16")[1].faults:
        yield "run `fp8kit dequantize`, which gives a plain model"


def _in_words(scheme: Scheme | str | None) -> str:
    if not isinstance(scheme, Scheme):
        return scheme or "usual"
    if scheme.block is None:
        return f"{scheme.format} with one scale"
    size = scheme.block[-1]
    return f"{scheme.format} with a scale for each {'token' if size == -1 else f'{size} values'}"
