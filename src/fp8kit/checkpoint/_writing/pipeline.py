"""Joins the parts of a pipeline into one result, which is written and resumed as a model is."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from fp8kit.checkpoint._files import Source, folders
from fp8kit.checkpoint._files.machine_paths import text_without_paths, without_paths
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._results import Verdict
from fp8kit.checkpoint._writing.evidence import Evidence
from fp8kit.checkpoint._writing.output import Output, index_file, shard_names
from fp8kit.checkpoint._writing.shards import Shard
from fp8kit.checkpoint._writing.small_files import json_text, shortened_paths, small_files
from fp8kit.checkpoint._writing.steps import Step


def copied(model: Source, out: Path, forced: bool) -> Output:
    """A part whose tensors stay as they are, even if they are quantized."""
    shards = tuple(
        Shard(
            name,
            tuple(Step(t, t) for t in model.tensors.values() if t.path == path),
            {"format": "pt"} | {k: text_without_paths(v) for k, v in model.shards[path].items()},
            model.stamps,
            forced,
        )
        for path, name in shard_names(model).items()
    )
    files: dict[str, bytes | Path] = {**index_file(model, shards)}
    if model.config is not None:
        files[folders.CONFIG] = json_text(without_paths(model.config))
    return Output(model, out, "none", {}, shards, model.config, files, (), {}, {}, ())


def joined(
    pipeline: Source, out: Path, parts: Mapping[str, Output], verdict: Verdict, forced: bool
) -> Output:
    """The first of `parts` is quantized, and gives the whole its dialect."""
    quantized = {name: part.settings for name, part in parts.items() if part.changed}
    settings = {**next(iter(quantized.values())), "parts": quantized}
    source = dataclasses.replace(
        pipeline,
        shards={path: x for part in parts.values() for path, x in part.source.shards.items()},
        stamps=pipeline.stamps
        | {path: x for part in parts.values() for path, x in part.source.stamps.items()},
    )
    evidence = Evidence({diffusers.LIBRARY: verdict})
    files, warnings = small_files(
        source, settings, False, evidence.forced() if forced else evidence
    )
    for name, part in parts.items():
        own = (file for file in part.files if file == folders.CONFIG or folders.is_index(file))
        files |= {f"{name}/{file}": part.files[file] for file in own}
        warnings += shortened_paths(f"{name}/{folders.CONFIG}", part.source.config)
    files[source.config_name] = json_text(without_paths(source.config))
    return Output(
        source,
        out,
        next(iter(parts.values())).dialect,
        settings,
        tuple(
            dataclasses.replace(shard, name=f"{name}/{shard.name}", prefix=f"{name}.")
            for name, part in parts.items()
            for shard in part.shards
        ),
        source.config,
        files,
        tuple(f"{name}.{weight}" for name, part in parts.items() for weight in part.changed),
        {f"{n}.{weight}": x for n, part in parts.items() for weight, x in part.schemes.items()},
        {f"{n}.{weight}": x for n, part in parts.items() for weight, x in part.skipped.items()},
        tuple(warnings),
    )
