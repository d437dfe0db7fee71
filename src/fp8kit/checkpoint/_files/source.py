"""A checkpoint's headers and configuration, wherever it came from. No tensor data is read."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fp8kit.checkpoint._files import folders, listing, machine_paths, pipelines, usual_names
from fp8kit.checkpoint._files.location import Location
from fp8kit.checkpoint._files.paths import PathLike
from fp8kit.checkpoint._files.safetensors import FileTensor, read_header
from fp8kit.checkpoint._files.stamps import Stamp, require_unchanged, stamp
from fp8kit.checkpoint._results import CheckpointError

ModelDtype = Literal["bfloat16", "float16", "float32"]

# Where config.json declares its quantization. The first is the one that is written.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MISTRAL_KEY = "quantization"  # in params.json. In config.json, that is MLX's.


@dataclass(frozen=True)
class Source:
    """A checkpoint as its headers describe it.

    Attributes:
        config: Its config.json, or the params.json of a model in Mistral's own form.
        shards: Each safetensors file's metadata.
        absent: The tensors that the index lists and no shard has.
        folder: Where its config and tokenizer are, unless it is a lone file.
        sentence_model: Whether it is a model of sentence-transformers.
        facts: What has been worked out of its config so far, such as its architecture.
        stamps: The versions of the files that this was read from.
        on_hub: The files that its folder has on the Hub, whether they were fetched or not.
        copy: Globs for the further files of its folder that a result is to have.
        parts: If it is a pipeline, which has no tensors of its own, the library of each part.
        public_name: What saved files may call it. It is empty if it has only a machine's path.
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
    config_name: str = folders.CONFIG
    stamps: dict[Path, Stamp | None] = field(default_factory=dict)
    hub_name: str | None = None
    on_hub: tuple[str, ...] = ()
    copy: tuple[str, ...] = ()
    public_name: str = ""
    parts: dict[str, str] = field(default_factory=dict)

    def require_unchanged(self) -> None:
        """Raise unless its files are still those whose headers were read."""
        require_unchanged(self.stamps)

    def require_no_adapter(self) -> None:
        """Raise if transformers would apply an adapter to these weights, as we would not."""
        is_adapter = any(usual_names.ADAPTER_FILES.fullmatch(path.name) for path in self.shards)
        if self.folder and not is_adapter and os.path.lexists(self.folder / usual_names.ADAPTER):
            raise CheckpointError(
                f"{self.hub_name or self.folder} holds an adapter beside its model, which "
                "transformers applies and fp8kit would leave out. Put adapter_config.json and "
                "adapter_model.* in one folder and the other files in another, and use the second. "
                "peft.PeftModel.from_pretrained(model, adapter_folder) then adds the adapter, also "
                "to a model from fp8kit.torch.load"
            )

    @property
    def is_in_memory(self) -> bool:
        """Whether it stands for a model that is being exported, which has no tokenizer."""
        return any(tensor.memory for tensor in self.tensors.values())

    @property
    def in_mistrals_form(self) -> bool:
        return self.config_name == folders.MISTRAL_CONFIG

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
        found = self.setting(*_keys_in(self.config_name)) or {}
        if not isinstance(found, dict):
            raise CheckpointError(
                f"{self.config_name}'s quantization_config must be a JSON object: {found!r}"
            )
        return found

    @property
    def plain_config(self) -> dict[str, Any]:
        """config.json without any quantization config."""
        return unquantized(self.config or {}, self.config_name)

    def config_with(self, quantization: dict[str, Any]) -> dict[str, Any]:
        """config.json with another quantization config."""
        if self.in_mistrals_form:
            raise CheckpointError(
                f"{self.path} is in Mistral's own form, whose names of layers are not those that "
                "a quantization config uses: take the model's files for transformers"
            )
        if self.config is None and self.path.is_dir():
            raise CheckpointError(
                f"{self.path / folders.CONFIG} is missing, and loaders need it. "
                "Only a result that is one .safetensors file does without"
            )
        return self.plain_config | {_QUANTIZATION_KEYS[0]: quantization}


def unquantized(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The content of the config file `name`, without what declares a quantization."""
    return {
        key: unquantized(value, name) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _keys_in(name)
    }


def _keys_in(name: str) -> tuple[str, ...]:
    return (MISTRAL_KEY,) * (name == folders.MISTRAL_CONFIG) + _QUANTIZATION_KEYS


def load(location: PathLike | Location, whole: bool = False) -> Source:
    """Read and validate a folder, a safetensors file or a model on the Hub.

    With `whole`, it may also be a pipeline, which then has `parts`.
    """
    where = location if isinstance(location, Location) else Location(location)
    path, on_hub = where.resolve(whole)
    named = Source(
        path,
        {},
        None,
        hub_name=None if on_hub is None else os.fspath(where.path),
        on_hub=tuple(on_hub or ()),
        copy=where.globs,
        public_name=machine_paths.public_name(
            os.fspath(where.path), where.subfolder, on_hub is not None
        ),
    )
    folder: Path | None
    if path.is_dir():
        folder = path
        present = [entry.name for entry in path.iterdir()]
        if folders.UNFINISHED in present and not (path / folders.CONFIG).exists():
            raise CheckpointError(f"{path} is unfinished: run the command that wrote it again")
        if whole and pipelines.is_pipeline(on_hub or present):
            return _as_pipeline(named)
        # Subfolders matter only to say what could be read instead.
        if not any(name.endswith(".safetensors") for name in present):
            present = listing.names_in(path)
        weights = folders.find_weights(path, on_hub or present)
    elif path.suffix in folders.PICKLES:
        raise CheckpointError(f"{path} is a pickle, not a safetensors file. {folders.PICKLE_HINT}")
    elif path.suffix == ".json":
        raise CheckpointError(f"{path} holds no weights: name the model's folder")
    else:
        weights, folder = folders.Weights([path.name]), path.parent
    assert folder is not None
    files = [folders.require_file(folder / name) for name in weights.files]
    index = folder / weights.index_name if weights.index_name else None
    is_mistrals = weights.files[0].startswith(folders.MISTRAL_WEIGHTS)
    config = folder / folders.MISTRAL_CONFIG
    config = config if is_mistrals and config.exists() else folder / folders.CONFIG
    if not (path.is_dir() or (folders.is_configured(path.name) and config.exists())):
        folder = None
    stamps = {file: stamp(file) for file in (*files, index, folder and config) if file}

    tensors: dict[str, FileTensor] = {}
    shards = {}
    for file in files:
        found, shards[file] = read_header(file)
        for tensor in found:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(
                    f"{tensor.name} is in both {first.path} and {file.name}: "
                    "name the one file to read, or remove the other"
                )
    return replace(
        named,
        tensors=tensors,
        config=folders.read_object(config) if folder else None,
        shards=shards,
        index=index,
        absent=tuple(name for name in weights.listed if name not in tensors),
        folder=folder,
        sentence_model=bool(folder and (folder / usual_names.MODULES).exists()),
        config_name=config.name,
        stamps=stamps,
    )


def _as_pipeline(named: Source) -> Source:
    folder, index = named.path, named.path / folders.PIPELINE_INDEX
    stamps = {index: stamp(index)}
    config = folders.read_object(index) or {}
    if not (parts := pipelines.parts_of(config, folder)):
        raise CheckpointError(f"{index} lists no parts: choose a model with `subfolder` or `file`")
    return replace(
        named, config=config, folder=folder, config_name=index.name, stamps=stamps, parts=parts
    )


def models_of(pipeline: Source) -> dict[str, Source]:
    """The parts of a pipeline that have weights."""
    folder = pipeline.path
    for part in (part for part in pipeline.parts if not any((folder / part).glob("[!.]*"))):
        raise CheckpointError(
            f"{folder / part} is missing or empty, and {pipeline.config_name} lists it"
        )
    names = [f"{part}/{file.name}" for part in pipeline.parts for file in (folder / part).iterdir()]
    models = {part: load(folder / part) for part in pipelines.models_among(pipeline.parts, names)}
    for part in (part for part, model in models.items() if model.config is None):
        if pipeline.parts[part] in ("diffusers", "transformers"):
            raise CheckpointError(f"{folder / part / folders.CONFIG} is missing")
    return models
