"""What `quantize` does with each part of a pipeline."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._spec import patterns
from fp8kit._spec.messages import and_more, as_keywords
from fp8kit.checkpoint._checks import headers, pipelines
from fp8kit.checkpoint._checks.loaders import transformers
from fp8kit.checkpoint._checks.loaders.registry import LOADERS
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._dialects.registry import writers
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._files.source import models_of
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._planning.prepared import Prepared, prepare
from fp8kit.checkpoint._results import (
    UNVERIFIED,
    CheckpointError,
    Finding,
    UnknownMethodError,
    Verdict,
    faults_in,
    statement,
    verdict_of,
    worst,
)
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.output import Output
from fp8kit.checkpoint._writing.pipeline import copied, joined

# What pipelines call these parts. Some have two, such as `transformer` and `transformer_2`.
_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\d)?|prior|decoder")
_TEXT_ENCODER = re.compile(r"text_encoder(_\d)?|mllm")
_LIBRARIES = diffusers.LIBRARY, transformers.LOADER.name
LARGE = 10**9  # weights. That takes in T5-XXL and language models, and leaves out every CLIP.


class PreparedPipeline(NamedTuple):
    output: Output
    findings: list[Finding]


def prepare_pipeline(
    pipeline: Source,
    out: Path,
    *,
    skip: Sequence[str],
    include: Sequence[str],
    for_denoisers: Mapping[str, Any],
    force: bool,
    rehearse: bool,
    **for_all: Any,
) -> PreparedPipeline:
    """Plan every part, or refuse. `for_denoisers` and `for_all` are options of `prepare`."""
    models = models_of(pipeline)
    for model in models.values():
        model.require_no_adapter()
    # The pipeline as a whole decides which other files go along.
    models = {part: dataclasses.replace(model, folder=None) for part, model in models.items()}
    wide = _skipped(models, skip)
    layers = [pattern for pattern in include if pattern not in models]
    denoisers = {
        part: model
        for part, model in models.items()
        if diffusers.is_its_model(model) and _DENOISER.fullmatch(part)
    }
    prepared: dict[str, Prepared] = {}
    findings: list[Finding] = []
    for part, model in models.items():
        if wide[part].keys() == model.tensors.keys():
            continue
        options = {"wide": wide[part], "force": force, "rehearse": rehearse, **for_all}
        if part in denoisers:
            options |= {"include": list(_own_patterns(layers, part, denoisers)), **for_denoisers}
            if isinstance(mix := for_denoisers["scheme"], Mapping):
                own = _own_patterns(mix, part, denoisers)
                options["scheme"] = {pattern: mix[given] for pattern, given in own.items()} or None
            prepared[part] = prepare(model, out, **options)
        elif pipeline.parts[part] != transformers.LOADER.name:
            if part in include:
                prepared[part] = _included(part, model, out, options)
        elif part in include or _is_large_encoder(part, model):
            found = _prepare_encoder(model, out, options)
            if isinstance(found, Prepared):
                prepared[part] = found
            elif part in include:
                raise CheckpointError(f"{part} cannot be quantized: {found}")
            else:
                cause, remedy = f"it is copied, because {found}", "Nothing needs doing"
                findings.append(Finding("part-copied", part, cause, remedy, "warning"))
    if not prepared:
        raise CheckpointError(
            f"there is nothing to quantize in {pipeline.path}: it has no denoiser or large text "
            f"encoder that is not skipped. Name a part with `include` ({and_more([*models], 8)})"
        )
    if layers and not any(map(_DENOISER.fullmatch, prepared)):
        raise CheckpointError(f"{as_keywords({'include': layers[0]})} matches no part or denoiser")
    for part, each in prepared.items():
        findings += pipelines.of_part(part, each.findings)
    verdicts = list(map(_verdict, prepared.values()))
    for part in (part for part in models if part not in prepared):
        own_findings = _review_copy(pipeline, part, models[part], rehearse)
        if (faults := faults_in(own_findings)) and not force:
            raise gate.refusal(faults, ())
        findings += own_findings
        verdicts += (verdict_of(library, own_findings) for library in _LIBRARIES)
    outputs = {part: each.output() for part, each in prepared.items()}
    outputs = dict(sorted(outputs.items(), key=lambda item: not _DENOISER.fullmatch(item[0])))
    outputs |= {p: copied(model, out, force) for p, model in models.items() if p not in prepared}
    return PreparedPipeline(joined(pipeline, out, outputs, worst(verdicts), force), findings)


def _skipped(models: Mapping[str, Source], skip: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each part, the tensors that patterns match, with the part's name before theirs or not."""
    wide: dict[str, dict[str, str]] = {part: {} for part in models}
    for pattern in skip:
        try:
            matches = patterns.matcher(pattern)
        except ValueError as error:
            raise CheckpointError(f"`skip` {error}") from None
        found = [
            (part, name)
            for part, model in models.items()
            for name, tensor in model.tensors.items()
            if any(matches(x) or matches(f"{part}.{x}") for x in (name, tensor.module))
        ]
        if not found:
            raise CheckpointError(
                f"{as_keywords({'skip': pattern})} matches no part or tensor of the pipeline: "
                + patterns.advice(pattern)
            )
        for part, name in found:
            known = diffusers.class_of(models[part])
            for each in (name, diffusers.current_name(known, name) if known else name):
                wide[part].setdefault(each, f"--skip {pattern}")
    return wide


def _own_patterns(
    given: Iterable[str], part: str, denoisers: Mapping[str, Source]
) -> dict[str, str]:
    """The patterns for one denoiser, less its name if that starts them, each with the given one.

    A pattern that fits no denoiser is kept, so that it gets the usual error.
    """

    def fits(pattern: str, name: str) -> bool:
        try:
            matches = patterns.matcher(pattern.removeprefix(f"{name}."))
        except ValueError:
            return False
        return any(matches(x.name) or matches(x.module) for x in denoisers[name].tensors.values())

    return {
        pattern.removeprefix(f"{part}."): pattern
        for pattern in given
        if fits(pattern, part) or not any(fits(pattern, name) for name in denoisers)
    }


def _review_copy(pipeline: Source, part: str, model: Source, rehearse: bool) -> list[Finding]:
    """What `check` would find in the headers of a part that is copied."""
    model, library = pipelines.as_loaded(pipeline, part, model)
    try:
        parsed = parse(model)
    except UnknownMethodError as error:
        return [Finding(UNVERIFIED, part, str(error), "Load the result to try it", "warning")]
    gate.inspect_source(parsed, rehearse and library is not None)
    return pipelines.of_part(part, headers.review(parsed, [LOADERS[library]] if library else []))


def _is_large_encoder(part: str, model: Source) -> bool:
    size = sum(tensor.size for tensor in model.tensors.values())
    return bool(_TEXT_ENCODER.fullmatch(part)) and size >= LARGE


def _included(part: str, model: Source, out: Path, options: Mapping[str, Any]) -> Prepared:
    if not diffusers.is_its_model(model):
        raise CheckpointError(f"{part} is no model of diffusers or transformers: drop `include`")
    return prepare(model, out, **options)


def _prepare_encoder(model: Source, out: Path, options: Mapping[str, Any]) -> Prepared | str:
    """A model of transformers in a form that is known to load, or else why there is none.

    Pipelines may call any part of it, so it is widened as it loads and not at its first call.
    """
    writer = next(each for each in writers(one_file=False) if each.widening)
    settings = {**options, "dialect": writer.name, "activations": "none", "force": True}
    try:
        prepared = prepare(model, out, **settings)
    except CheckpointError as error:  # it is quantized already, or has nothing to quantize
        return str(error)
    plan = prepared.plan
    config = plan.source.config_with({**(writer.config(plan) or {}), **(writer.widening or {})})
    review = gate.review(plan.source, writer.tensors(plan), config, writer)
    if (faults := gate.lie_in_the_source(review.faults)) and not options["force"]:
        raise gate.refusal(faults, ())
    if review.verdicts[transformers.LOADER.name] != "loads":
        return f"it is not known to load: {statement((review.faults or review.own)[0])}".rstrip(".")
    draft = prepared.draft._replace(review=review)
    return prepared._replace(draft=draft, findings=review.own, forced=options["force"])


def _verdict(prepared: Prepared) -> Verdict:
    """In diffusers, which has transformers load that library's models."""
    library = diffusers.LIBRARY if diffusers.is_its_model(prepared.original) else "transformers"
    return prepared.draft.review.verdicts.get(library, "fails")
