"""A checkpoint's headers and configuration, wherever it came from. No tensor data is read."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8kit.checkpoint import _folder, _hub
from fp8kit.checkpoint._paths import PathLike, expanded
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored, read_header

# The stems under which a file is the weights of the `config.json` beside it.
_CONFIGURED = ("model", "diffusion_pytorch_model")


@dataclass(frozen=True)
class Source:
    """`shards` holds each file's metadata. `absent` is what the index lists and no shard has."""

    path: Path
    tensors: dict[str, Stored]
    config: dict[str, Any] | None
    shards: dict[Path, dict[str, str]] = field(default_factory=dict)
    modelopt: dict[str, Any] | None = None
    index: Path | None = None
    absent: tuple[str, ...] = ()
    folder: Path | None = None

    def setting(self, *keys: str) -> Any:
        """The first of these keys in the language model's configuration, or else the whole's."""
        config = self.config or {}
        places = [place for place in (config.get("text_config"), config) if isinstance(place, dict)]
        values = (place.get(key) for place in places for key in keys)
        return next((value for value in values if value is not None), None)

    def count(self, *keys: str) -> int | None:
        """A setting that is a positive integer."""
        value = self.setting(*keys)
        return value if type(value) is int and value > 0 else None


def load(location: PathLike) -> Source:
    """Read and validate a folder, a safetensors file or a model on the Hub."""
    path = expanded(location)
    if not (path.exists() or path.is_symlink()):
        if not _hub.could_name_a_model(os.fspath(location)):
            raise FileNotFoundError(f"{path} does not exist")
        path = _hub.download(os.fspath(location))
    path = path.absolute()
    folder: Path | None
    index, listed = None, {}
    if path.is_dir():
        folder = path
        if (path / _folder.UNFINISHED).exists() and not (path / _folder.CONFIG).exists():
            raise CheckpointError(f"{path} is unfinished: run the command that wrote it again")
        if index := _folder.find_index(path):
            listed = _folder.read_index(index)
        files = [path / name for name in sorted(set(listed.values()))]
        files = files or _folder.unindexed_shards(path)
    elif path.suffix in _folder.PICKLES:
        raise CheckpointError(f"{path} is a pickle, not a safetensors file. {_folder.PICKLE_HINT}")
    elif path.suffix == ".json":
        raise CheckpointError(f"{path} holds no weights: name the model's folder")
    else:
        configured = path.name.partition(".")[0].partition("-0")[0] in _CONFIGURED
        folder = path.parent if configured and (path.parent / _folder.CONFIG).exists() else None
        files = [path]

    tensors: dict[str, Stored] = {}
    shards = {}
    for file in [*map(_folder.require_file, files)]:
        found, shards[file] = read_header(file)
        for tensor in found:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(
                    f"{tensor.name} is in both {first.path} and {file.name}: "
                    "name the one file to read, or remove the other"
                )
    return Source(
        path,
        tensors,
        _folder.read_object(folder / _folder.CONFIG) if folder else None,
        shards,
        _folder.read_object(folder / _folder.MODELOPT_CONFIG) if folder else None,
        index,
        tuple(name for name in listed if name not in tensors),
        folder,
    )
