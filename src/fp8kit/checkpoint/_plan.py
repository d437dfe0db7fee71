"""Everything that a run will write, settled before it writes anything."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8kit.checkpoint import _dialects, _folder, _layers, _rules, _structure
from fp8kit.checkpoint._loaders import LOADERS, loaders_for
from fp8kit.checkpoint._paths import PathLike, expanded
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._safetensors import Stored
from fp8kit.checkpoint._shard import Shard
from fp8kit.checkpoint._source import Source
from fp8kit.checkpoint._steps import Step


@dataclass(frozen=True)
class Plan:
    """`files` are the small ones, as content or a path to copy, in the order of writing."""

    source: Source
    out: Path
    dialect: str
    settings: dict[str, Any]
    shards: tuple[Shard, ...]
    config: dict[str, Any] | None
    files: dict[str, bytes | Path]
    changed: tuple[str, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)

    def review(self) -> list[Finding]:
        """`check`'s findings on the result. Only the limits of the first loader count as faults."""
        tensors = {tensor.name: tensor for shard in self.shards for tensor in shard.tensors}
        result = Source(self.out, tensors, self.config, absent=self.source.absent)
        reading = _layers.read(result)
        loaders = loaders_for(reading.dialect)
        findings = _rules.review(reading, [LOADERS[name] for name in loaders])
        return [
            _rules.as_warning(finding)
            if finding.loader in loaders[1:] or finding.code == "missing-tensor"
            else finding
            for finding in findings
        ]


def out_path(out: PathLike) -> Path:
    """Where a result goes. A name such as `a.gguf` would become a folder, so it is refused."""
    path = expanded(out).absolute()
    if path.suffix in _folder.ANY_WEIGHTS and not (is_one_file(path) or path.is_dir()):
        raise CheckpointError(
            f"fp8kit writes no {path.suffix} files: name a folder or a .safetensors file"
        )
    return path


def is_one_file(out: Path) -> bool:
    """Whether a result is a lone safetensors file, not a folder."""
    return out.suffix == ".safetensors"


def assemble(
    source: Source,
    out: Path,
    dialect: str,
    settings: dict[str, Any],
    steps: Iterable[tuple[Stored, list[Step]]],
    config: dict[str, Any] | None,
    changed: Iterable[str],
    skipped: Mapping[str, str],
) -> Plan:
    """Put each list of steps in the shard that its tensor came from, and add the small files."""
    alone = is_one_file(out) or dialect == "comfyui"
    if is_one_file(out) and dialect not in ("comfyui", "none"):
        raise CheckpointError(
            f"a {dialect} checkpoint is a folder with a config.json, and {out.name} names a file: "
            "name a folder, or use --dialect comfyui"
        )
    names = {path: path.name for path in source.shards}
    if is_one_file(out):
        names = dict.fromkeys(names, out.name)
    elif alone or (len(names) == 1 and not any(n.startswith("diffusion_") for n in names.values())):
        names = dict.fromkeys(names, _folder.WEIGHTS)
    grouped: dict[str, list[Step]] = {}
    metadata: dict[str, dict[str, str]] = {}
    for tensor, made in steps:
        grouped.setdefault(names[tensor.path], []).extend(made)
    for path, found in source.shards.items():
        carried = {key: text for key, text in found.items() if key not in _dialects.METADATA_KEYS}
        metadata.setdefault(names[path], {"format": "pt"}).update(carried)
    shards = tuple(Shard(name, tuple(made), metadata[name]) for name, made in grouped.items())

    places: dict[str, str] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if tensor.name in places:
                raise CheckpointError(f"the source already has a tensor named {tensor.name}")
            places[tensor.name] = shard.name
    files: dict[str, bytes | Path] = {}
    if not alone:
        files |= _folder.companions(source.folder) if source.folder else {}
        if len(set(names.values())) > 1:
            total = sum(tensor.nbytes for shard in shards for tensor in shard.tensors)
            index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
            files[source.index.name if source.index else _folder.INDEX] = _text(index)
        if config is not None:
            files[_folder.CONFIG] = _text(config)
    config = None if alone else config
    return Plan(source, out, dialect, settings, shards, config, files, tuple(changed), skipped)


def configured(source: Source, quantization: dict[str, Any] | None) -> dict[str, Any] | None:
    """The source's configuration with another `quantization_config`, or with none."""

    def stripped(config: dict[str, Any]) -> dict[str, Any]:
        return {
            key: stripped(value) if key == "text_config" and isinstance(value, dict) else value
            for key, value in config.items()
            if key not in _dialects.CONFIG_KEYS
        }

    if quantization is None:
        return None if source.config is None else stripped(source.config)
    if source.config is None and source.path.is_dir():
        raise CheckpointError(
            f"{source.path / _folder.CONFIG} is missing, and loaders need it. "
            "Only --dialect comfyui does without"
        )
    return stripped(source.config or {}) | {"quantization_config": quantization}


def skip_list(source: Source, plain: Iterable[Stored]) -> list[str]:
    """Every module that a loader might take for a quantized one, though it is not."""
    modules = []
    for tensor in plain:
        role = _structure.role_of(tensor, source)
        if role and tensor.name != tensor.module and not _structure.is_token_table(tensor):
            modules.append(tensor.module)
        if role == "fused experts":
            modules.append(tensor.module.rpartition(".")[0])
        elif role and (experts := _structure.experts_of(tensor.module)):
            modules.append(experts)
    return list(dict.fromkeys(modules + _structure.tied_heads(source)))


def _text(content: dict[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
