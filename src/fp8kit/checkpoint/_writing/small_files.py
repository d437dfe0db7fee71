"""The files of a result besides its weights: copied, rewritten, or named in a warning."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._spec.messages import and_more, as_keywords
from fp8kit.checkpoint._files import (
    Source,
    companions,
    folders,
    listing,
    machine_paths,
    pipelines,
    usual_names,
)
from fp8kit.checkpoint._files.source import unquantized
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing.card import card_for
from fp8kit.checkpoint._writing.evidence import Evidence


class SmallFiles(NamedTuple):
    """Each file is its content, or the path to copy."""

    files: dict[str, bytes | Path]
    warnings: list[Finding]


def json_text(content: Any) -> bytes:
    """A config or an index, as it is stored."""
    return f"{json.dumps(content, indent=2)}\n".encode()


def small_files(
    source: Source, settings: dict[str, Any], one_file: bool, evidence: Evidence
) -> SmallFiles:
    """What goes along from the source's folder, apart from its own config."""
    source.require_no_adapter()
    if source.copy and (one_file or not source.folder):
        raise CheckpointError("`copy` needs a source and a result that are both a model's folder")
    if not (folder := source.folder):
        return SmallFiles({}, [])
    names = listing.names_in(folder, lambda name: listing.spelled_out(source.copy, name))
    read = [*(path.name for path in source.shards), source.config_name]
    names += source.on_hub
    if source.parts:
        read = [path.relative_to(folder).as_posix() for path in source.stamps]
        read += pipelines.model_files(pipelines.models_among(source.parts, names))
    found = companions.sort(folder, names, read, source.copy, source.parts)
    if one_file:
        weights = (n for n in found.needed + found.left_out if n.endswith(folders.ANY_WEIGHTS))
        cause, remedy = "it is not in the result, which is one file", "Keep it if it is needed"
        return SmallFiles({}, [Finding("left-out", n, cause, remedy, "warning") for n in weights])
    _require_followed(found, folder)

    broken = [name for name in found.optional if not (folder / name).is_file()]
    carried = sorted({*found.needed, *found.optional}.difference(broken))
    cause = "it is not in the result, which has only what loaders and the model card need"
    warnings = [
        Finding("left-out", name, cause, "Pass `copy` with a glob for more", "warning")
        for name in (*found.left_out, *broken)
    ]
    warnings += shortened_paths(source.config_name, source.config)
    files: dict[str, bytes | Path] = {}
    for name in carried:
        files[name] = path = folders.require_file(folder / name)
        if name == usual_names.CARD:
            files[name] = card_for(path, source, settings, carried, evidence)
        elif name in found.needed and usual_names.is_config(name):
            config = new = folders.read_json(path)
            if name in (folders.CONFIG, folders.MISTRAL_CONFIG):  # that of the model's other form
                new = unquantized(folders.read_object(path) or {}, name)
            if (new := machine_paths.without_paths(new)) != config:
                files[name] = json_text(new)
            warnings += shortened_paths(name, config)
    if source.hub_name and not source.on_hub:
        _require_cached(source, carried)
        cause = "the Hub could not be reached, so only the files in its cache are in the result"
        remedy = "Run again online if the card or the licence is not among them"
        warnings.append(Finding("hub-offline", source.hub_name, cause, remedy, "warning"))
    return SmallFiles(files, warnings)


def _require_followed(found: companions.Companions, folder: Path) -> None:
    """Raise if the result would lack a file that loaders need, or that was asked for."""
    if found.behind_links:
        links = [name.rstrip("/") for name in found.behind_links]
        options = " ".join(as_keywords({"copy": name}) for name in links)
        raise CheckpointError(
            f"loaders need {and_more(links, 8)}, and in {folder} that is a link to another place, "
            f"which may be private. To follow it, pass {options}"
        )
    if found.unmatched:
        raise CheckpointError(
            f"{as_keywords({'copy': found.unmatched[0]})} matches no file in {folder} that can be "
            "copied. A link that leaves the folder must be named without a wildcard, and the "
            "model's own safetensors and their description are never copied"
        )


def shortened_paths(name: str, config: Any) -> list[Finding]:
    """Warnings of the settings that held a path, since a model's own code might follow it."""
    cause = "it held a path of this or another machine, of which only the last part is kept"
    remedy = "If the model loads something from there, put that one's name on the Hub in its place"
    return [
        Finding("path-shortened", f"{key} in {name}", cause, remedy, "warning")
        for key, path in machine_paths.paths_in(config)
        if not (machine_paths.is_origin(key) or machine_paths.hub_name_of(path))
    ]


def _require_cached(source: Source, cached: Collection[str]) -> None:
    """Without the Hub's list of files, raise if its cache lacks what such a model usually has."""
    has_text = source.count("vocab_size") is not None
    has_media = source.setting("vision_config", "audio_config", "image_size", "num_mel_bins")
    is_bare = (source.class_name or "").endswith("Model") and "LMHead" not in str(source.class_name)
    usual = (
        ("tokenizer", has_text, usual_names.VOCABULARY),
        ("processor", has_media and source.model_type, usual_names.PROCESSOR),
        # Only a download of the whole repository, which has the card, shows that there are none.
        (
            "modules for sentence-transformers",
            has_text and is_bare and usual_names.CARD not in cached,
            usual_names.SENTENCE_SETTINGS,
        ),
    )
    for what, is_expected, pattern in usual:
        if is_expected and not any(map(pattern.fullmatch, cached)):
            raise CheckpointError(
                f"the Hub cannot be reached, and its cache has no {what} of {source.hub_name}. Run "
                f"again online. If the model has none, name {source.folder} as the source"
            )
