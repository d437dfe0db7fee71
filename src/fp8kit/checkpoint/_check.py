"""`check`: will a checkpoint load correctly?"""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from typing import get_args

from fp8kit._spec.options import require_choice, require_integer
from fp8kit.checkpoint._checks import completeness, fp4_values, headers, pipelines, values
from fp8kit.checkpoint._checks.loaders import transformers
from fp8kit.checkpoint._checks.loaders.registry import LOADERS, LoaderName
from fp8kit.checkpoint._dialects.declaration import Declaration
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._files import Location, PathLike, Source, load
from fp8kit.checkpoint._files.source import models_of
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._model.architecture import consult_transformers
from fp8kit.checkpoint._results import (
    UNVERIFIED,
    CheckpointError,
    Finding,
    Report,
    UnknownMethodError,
    Verdict,
    verdict_of,
    worst,
)


def check(
    path: PathLike,
    *,
    loader: LoaderName | None = None,
    tensor_parallel: int = 1,
    rehearse: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
) -> Report:
    """Find what would make a checkpoint fail to load, or load with the wrong values.

    Every tensor is read once, in bounded memory. A damaged file is a finding too; only a path that
    does not exist raises.

    Args:
        path: A folder, a safetensors file or a name on the Hub. A pipeline of diffusers is judged
            by all its parts.
        loader: Whose limits to apply. By default, those of all the loaders that the dialect is for:
            they are then faults if all of them fail, and warnings otherwise.
        tensor_parallel: The number of devices that vLLM splits the model over. Above 1, it implies
            `loader="vllm"`.
        rehearse: Run the installed transformers or diffusers on the headers. transformers is run
            unasked for an architecture that fp8kit does not know, and where a weight seems absent
            or misshapen. A checkpoint's own code is never run.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder that holds the model.
        file: The one file to read, if a folder holds several models.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/a.safetensors", {"w": fp8kit.quantize([[float("inf")]])})
    ...     report = check(f"{folder}/a.safetensors")
    >>> report.ok, report.findings[0].code, report.findings[0].tensor
    (False, 'nonfinite-scale', 'w_scale')
    """
    require_choice("loader", loader, (*get_args(LoaderName), None))
    ranks = require_integer("tensor_parallel", tensor_parallel)
    if ranks < 1:
        raise ValueError(f"`tensor_parallel` must be at least 1; got {ranks}")
    if ranks > 1 and (loader := loader or "vllm") != "vllm":
        raise ValueError(f"the tensor-parallel rules are vllm's, and the loader is {loader}")
    if rehearse and loader not in (None, transformers.LOADER.name, diffusers.LIBRARY):
        raise ValueError(f"`rehearse` runs transformers or diffusers, and the loader is {loader}")
    try:
        whole = loader in (None, diffusers.LIBRARY)
        source = load(Location(path, revision, subfolder, file), whole)
        loader = "diffusers" if source.parts else loader
        found = models_of(source) if source.parts else parse(source)
    except CheckpointError as error:
        return _unread(os.fspath(path), error, (loader,) if loader else ())
    if isinstance(found, ParsedCheckpoint):
        return _check_model(found, loader, ranks, rehearse)
    return _joined({part: _check_part(source, part, x, rehearse) for part, x in found.items()})


def _check_part(pipeline: Source, part: str, model: Source, rehearse: bool) -> Report:
    """A part of a pipeline, in the library that loads it."""
    try:
        model, library = pipelines.as_loaded(pipeline, part, model)
        parsed = parse(model)
    except CheckpointError as error:
        return _unread(model.config_name, error, (diffusers.LIBRARY,))
    report = _check_model(parsed, library, 1, rehearse and library is not None)
    findings = *report.findings, *pipelines.variant_doubts(model, library)
    return dataclasses.replace(report, findings=findings)


def _joined(parts: Mapping[str, Report]) -> Report:
    """The report on a pipeline. Its dialect is the denoiser's, if that is quantized."""
    findings = [f for part, x in parts.items() for f in pipelines.of_part(part, x.findings)]
    verdicts: list[Verdict] = [verdict_of(diffusers.LIBRARY, findings)]
    verdicts += (verdict for report in parts.values() for verdict in report.verdicts.values())
    own = [x for x in parts.values() if x.schemes and diffusers.LIBRARY in x.verdicts]
    main = next(iter(own or [x for x in parts.values() if x.schemes]), None)
    return Report(
        dialect=main.dialect if main else "none",
        schemes=dict(sum((Counter(x.schemes) for x in parts.values()), Counter[str]())),
        sizes=dict(sum((Counter(x.sizes) for x in parts.values()), Counter[str]()).most_common()),
        loaders={name: version for x in parts.values() for name, version in x.loaders.items()},
        findings=tuple(sorted(findings, key=lambda finding: finding.severity)),
        verdicts={diffusers.LIBRARY: worst(verdicts)},
    )


def _check_model(
    parsed: ParsedCheckpoint, loader: str | None, ranks: int, rehearse: bool
) -> Report:
    loaders = [LOADERS[name] for name in ((loader,) if loader else parsed.loaders)]
    if rehearse and diffusers.is_its_model(parsed.source):
        diffusers.consult(parsed.source)
        loaders = loaders or [LOADERS[diffusers.LIBRARY]]
    elif rehearse and transformers.LOADER not in loaders:
        loaders.append(transformers.LOADER)
    if transformers.LOADER in loaders:
        consult_transformers(parsed.source, rehearse, completeness.is_suspect(parsed))
    findings = headers.review(parsed, loaders, ranks)
    findings += [*values.scan_scales(parsed), *values.scan_weights(parsed)]
    if LOADERS["vllm"] in loaders and parsed.has_rules_for("vllm"):
        findings += fp4_values.scan(parsed)
    parsed.source.require_unchanged()
    verdicts = {known.name: verdict_of(known.name, findings) for known in loaders}
    if set(verdicts.values()) != {"fails"}:
        findings = [headers.as_warning(f) if f.loader else f for f in findings]

    sizes: Counter[str] = Counter()
    for name, tensor in parsed.stored.items():
        sizes[str(parsed.declaration.formats.get(name, tensor.element))] += tensor.nbytes
    schemes = Counter(map(_scheme_name, parsed.layers.values()))
    return Report(
        dialect=parsed.dialect,
        schemes=dict(schemes),
        sizes=dict(sizes.most_common()),
        loaders={known.name: known.version for known in loaders},
        findings=tuple(sorted(findings, key=lambda finding: finding.severity)),
        verdicts=verdicts,
    )


def _unread(path: str, error: CheckpointError, loaders: tuple[str, ...]) -> Report:
    if isinstance(error, UnknownMethodError):
        remedy = "Load it, and compare its outputs with the original model's"
        finding = Finding(UNVERIFIED, path, str(error), remedy, "warning")
        loaders = loaders or error.loaders
    else:
        remedy = "Nothing else can be checked until this is put right"
        finding = Finding("unreadable", path, str(error), remedy)
    verdicts = {loader: verdict_of(loader, [finding]) for loader in loaders or Declaration.loaders}
    return Report(
        dialect="unknown", schemes={}, sizes={}, loaders={}, findings=(finding,), verdicts=verdicts
    )


def _scheme_name(layer: Layer) -> str:
    kind, scheme = layer.kind, layer.scheme
    block = f" {'x'.join(map(str, scheme.block or ()))}" if kind == "block" else ""
    return f"{scheme.format}, {kind}{block}, {scheme.scale_format} scales"
