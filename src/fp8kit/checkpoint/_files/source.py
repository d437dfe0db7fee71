"""A checkpoint's headers and configuration, wherever it came from. No tensor data is read."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fp8kit.checkpoint._files import folders, hub
from fp8kit.checkpoint._files.paths import PathLike, expanded
from fp8kit.checkpoint._files.safetensors import FileTensor, read_header
from fp8kit.checkpoint._results import CheckpointError

ModelDtype = Literal["bfloat16", "float16", "float32"]

# Where config.json declares its quantization. The first is the one that is written.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# The stems under which a file is the weights of the `config.json` beside it.
_CONFIGURED = ("model", "diffusion_pytorch_model")


@dataclass(frozen=True)
class Source:
    """A checkpoint as its headers describe it.

    Attributes:
        config: Its config.json.
        shards: Each safetensors file's metadata.
        absent: The tensors that the index lists and no shard has.
        folder: Where its config and tokenizer are, unless it is a lone file.
        sentence_model: Whether it is a model of sentence-transformers.
        facts: What has been worked out of its config so far, such as its architecture.
    """

    path: Path
    tensors: dict[str, FileTensor]
    config: dict[str, Any] | None
    shards: dict[Path, dict[str, str]] = field(default_factory=dict)
    index: Path | None = None
    absent: tuple[str, ...] = ()
    folder: Path | None = None
    sentence_model: bool = False
    facts: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def model_type(self) -> str | None:
        found = (self.config or {}).get("model_type")
        return found if isinstance(found, str) else None

    @property
    def class_name(self) -> str | None:
        """The first of config.json's `architectures`."""
        names = (self.config or {}).get("architectures")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None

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

    @property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config`, which is empty if there is none."""
        found = self.setting(*_QUANTIZATION_KEYS) or {}
        if not isinstance(found, dict):
            raise CheckpointError(
                f"config.json's quantization_config must be a JSON object: {found!r}"
            )
        return found

    @property
    def plain_config(self) -> dict[str, Any]:
        """config.json without any quantization config."""
        return _unquantized(self.config or {})

    def config_with(self, quantization: dict[str, Any]) -> dict[str, Any]:
        """config.json with another quantization config."""
        if self.config is None and self.path.is_dir():
            raise CheckpointError(
                f"{self.path / folders.CONFIG} is missing, and loaders need it. "
                "Only a result that is one .safetensors file does without"
            )
        return self.plain_config | {_QUANTIZATION_KEYS[0]: quantization}


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }


def load(location: PathLike) -> Source:
    """Read and validate a folder, a safetensors file or a model on the Hub."""
    path = expanded(location)
    if not (path.exists() or path.is_symlink()):
        if not hub.could_name_a_model(os.fspath(location)):
            raise FileNotFoundError(f"{path} does not exist")
        path = hub.download(os.fspath(location))
    path = path.absolute()
    folder: Path | None
    index, listed = None, {}
    if path.is_dir():
        folder = path
        if (path / folders.UNFINISHED).exists() and not (path / folders.CONFIG).exists():
            raise CheckpointError(f"{path} is unfinished: run the command that wrote it again")
        if index := folders.find_index(path):
            listed = folders.read_index(index)
        files = [path / name for name in sorted(set(listed.values()))]
        files = files or folders.unindexed_shards(path)
    elif path.suffix in folders.PICKLES:
        raise CheckpointError(f"{path} is a pickle, not a safetensors file. {folders.PICKLE_HINT}")
    elif path.suffix == ".json":
        raise CheckpointError(f"{path} holds no weights: name the model's folder")
    else:
        configured = path.name.partition(".")[0].partition("-0")[0] in _CONFIGURED
        folder = path.parent if configured and (path.parent / folders.CONFIG).exists() else None
        files = [path]

    tensors: dict[str, FileTensor] = {}
    shards = {}
    for file in [*map(folders.require_file, files)]:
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
        folders.read_object(folder / folders.CONFIG) if folder else None,
        shards,
        index,
        tuple(name for name in listed if name not in tensors),
        folder,
        bool(folder and (folder / "modules.json").exists()),
    )
