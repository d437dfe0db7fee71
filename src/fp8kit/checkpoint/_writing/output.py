"""Every file that a run will write, settled before it writes anything."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8kit.checkpoint._dialects.registry import undeclaring, writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, PathLike, Source, expanded, folders, usual_names
from fp8kit.checkpoint._files.machine_paths import text_without_paths, without_paths
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing.evidence import Evidence
from fp8kit.checkpoint._writing.shards import Shard
from fp8kit.checkpoint._writing.small_files import json_text, small_files
from fp8kit.checkpoint._writing.steps import Step


@dataclass(frozen=True)
class Output:
    """A result's files. `files` are the small ones, as content or a path to copy, in order."""

    source: Source
    out: Path
    dialect: str
    settings: dict[str, Any]
    shards: tuple[Shard, ...]
    config: dict[str, Any] | None
    files: dict[str, bytes | Path]
    changed: tuple[str, ...]
    schemes: Mapping[str, str]
    skipped: Mapping[str, str]
    warnings: tuple[Finding, ...]

    @property
    def small_bytes(self) -> int:
        """The size of all files but the shards."""
        return sum(
            len(x) if isinstance(x, bytes) else x.stat().st_size for x in self.files.values()
        )


def out_path(out: PathLike) -> Path:
    """Where a result goes. A name such as `a.gguf` would become a folder, so it is refused."""
    path = expanded(out).absolute()
    if path.suffix in folders.ANY_WEIGHTS and not (is_one_file(path) or path.is_dir()):
        raise CheckpointError(
            f"fp8kit writes no {path.suffix} files: name a folder or a .safetensors file"
        )
    return path


def is_one_file(out: Path) -> bool:
    """Whether a result is a lone safetensors file, not a folder."""
    return out.suffix.lower() == ".safetensors"


def hidden_path(out: Path, name: str) -> Path:
    """The place of a run's working file: inside a result's folder, or beside a lone file."""
    return out.with_name(f".{out.name}{name}") if is_one_file(out) else out / name


def require_fit(writer: Writer, out: Path) -> None:
    """Raise if a dialect needs a folder and `out` names a file."""
    if is_one_file(out) and not writer.one_file:
        raise CheckpointError(
            f"a {writer.name} checkpoint is a folder with a config.json, and {out.name} names a "
            f"file: name a folder, or use `dialect={writers(one_file=True)[0].name!r}`"
        )


def assemble(
    source: Source,
    out: Path,
    writer: Writer | None,
    settings: dict[str, Any],
    steps: Iterable[tuple[FileTensor, list[Step]]],
    config: dict[str, Any] | None,
    changed: Mapping[str, str | None],
    skipped: Mapping[str, str],
    forced: bool,
    evidence: Evidence,
) -> Output:
    """Put each list of steps in the shard that its tensor came from, and add the small files.

    `changed` gives the name of each changed weight's scheme, or None if it becomes wide.
    """
    dialect, alone = (writer.name, writer.one_file) if writer else ("none", is_one_file(out))
    names = {path: path.name for path in source.shards}
    if is_one_file(out):
        names = dict.fromkeys(names, out.name)
    elif alone:
        names = dict.fromkeys(names, folders.WEIGHTS)
    else:
        names = shard_names(source)
    grouped: dict[str, list[Step]] = {}
    metadata: dict[str, dict[str, str]] = {}
    for tensor, made in steps:
        grouped.setdefault(names[tensor.path], []).extend(made)
    results = [result for made in grouped.values() for step in made for result in step.results]
    declared = writer.metadata(results) if writer else {}
    for path, found in source.shards.items():
        carried = {key: text_without_paths(text) for key, text in undeclaring(found).items()}
        metadata.setdefault(names[path], {"format": "pt"}).update(carried | declared)
    shards = tuple(
        Shard(name, tuple(made), metadata[name], source.stamps, forced)
        for name, made in grouped.items()
    )

    seen = set[str]()
    for tensor in results:
        if tensor.name in seen:
            raise CheckpointError(f"the source already has a tensor named {tensor.name}")
        seen.add(tensor.name)
    files, warnings = small_files(
        source, settings, alone, evidence.forced() if forced else evidence
    )
    if not alone:
        files |= index_file(source, shards)
        if config is not None:
            files[source.config_name] = json_text(without_paths(config))
    config = None if alone else config
    return Output(
        source,
        out,
        dialect,
        settings,
        shards,
        config,
        files,
        tuple(changed),
        {name: kind for name, kind in changed.items() if kind},
        skipped,
        tuple(warnings),
    )


def shard_names(source: Source) -> dict[Path, str]:
    """What each shard is called in a folder. They get the names that loaders look for."""
    names = {path: path.name for path in source.shards}
    if all(map(usual_names.WEIGHTS.fullmatch, names.values())):  # downloads pass over a variant
        plain = {path: folders.VARIANT.sub("", name) for path, name in names.items()}
        names = plain if len({*plain.values()}) == len(names) else names
    if len(names) == 1 and diffusers.is_its_model(source):
        return dict.fromkeys(names, folders.DIFFUSERS_NAMES.weights)
    if len(names) == 1 and not _keeps_its_name(source):
        return dict.fromkeys(names, folders.WEIGHTS)
    return names


def index_file(source: Source, shards: Sequence[Shard]) -> dict[str, bytes]:
    """The name and the content of the index, if the source has several shards."""
    if len(source.shards) < 2:
        return {}
    places = {tensor.name: shard.name for shard in shards for tensor in shard.tensors}
    total = sum(tensor.nbytes for shard in shards for tensor in shard.tensors)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
    name = source.index.name if source.index else folders.INDEX
    name = folders.DIFFUSERS_NAMES.index_name if diffusers.is_its_model(source) else name
    return {name: json_text(index)}


def _keeps_its_name(source: Source) -> bool:
    """Whether loaders look for a lone shard under another name than `model.safetensors`."""
    return source.in_mistrals_form or next(iter(source.shards)).name.startswith("diffusion_")
