"""Which files of a model's folder are its weights, and how its JSON files are read."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint._files.safetensors import LARGEST_HEADER
from fp8kit.checkpoint._results import CheckpointError

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
MODELOPT_CONFIG = "hf_quant_config.json"
PIPELINE_INDEX = "model_index.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNFINISHED = ".fp8kit-unfinished"
CALIBRATION = ".fp8kit-calibration"  # the store of the layers that are calibrated so far

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
ANY_WEIGHTS = (
    *PICKLES,
    *(".safetensors", ".index.json", ".gguf", ".h5", ".msgpack", ".npz", ".onnx", ".onnx_data"),
    *(".ot", ".tflite", ".sft", ".nemo"),
)
PICKLE_HINT = (
    "Pickles can run code, so fp8kit does not open them. If you trust this one, load the model "
    "with transformers and call save_pretrained(), which writes safetensors"
)

# What loaders call the weights that the config beside them describes, the likeliest first.
MISTRAL_WEIGHTS = "consolidated"
_STEMS = ("model", "model.safetensors", "diffusion_pytorch_model", MISTRAL_WEIGHTS)
VARIANT = re.compile(r"\.(fp|bf)\d+(?=[.-])")  # in the name of a file of weights
_DEEPEST = 64  # levels of JSON. Far more would overflow the stack of whatever copies or prints it.


class UsualNames(NamedTuple):
    """What a library calls a model's one file of weights, and the index of several."""

    weights: str
    index_name: str


DIFFUSERS_NAMES = UsualNames(
    "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"
)


class Weights(NamedTuple):
    """A model's safetensors files, and its index with the shard of each tensor, if it has one."""

    files: list[str]
    index_name: str | None = None
    listed: dict[str, str] = {}  # noqa: RUF012


def parse_json(text: bytes | str, where: object) -> Any:
    """Any JSON value of a reasonable depth."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    level = [parsed]
    for _ in range(_DEEPEST):
        inner = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [value for values in inner for value in values]
    if level:
        raise CheckpointError(f"{where} is nested more than {_DEEPEST} levels deep")
    return parsed


def parse_object(text: bytes | str, where: object) -> dict[str, Any]:
    """A JSON object."""
    if not isinstance(parsed := parse_json(text, where), dict):
        raise CheckpointError(f"{where} must hold a JSON object; it holds {type(parsed).__name__}")
    return parsed


def read_json(path: Path) -> Any:
    """The JSON value in a file, or `None` if there is no such file."""
    return parse_json(_content(path), path) if os.path.lexists(path) else None


def read_object(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or `None` if there is no such file."""
    return parse_object(_content(path), path) if os.path.lexists(path) else None


def _content(path: Path) -> bytes:
    if require_file(path).stat().st_size > LARGEST_HEADER:
        raise CheckpointError(f"{path} is over the limit of {LARGEST_HEADER} bytes")
    return path.read_bytes()


def require_file(path: Path) -> Path:
    """Raise unless a path leads to a regular file."""
    if path.is_file():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is not a regular file")
    link = f": it links to {path.readlink()}, which does not exist" if path.is_symlink() else ""
    raise CheckpointError(f"{path} is missing{link}")


def is_index(name: str) -> bool:
    """Whether a name is that of an index of safetensors files, at the top of its folder."""
    return name.endswith(".safetensors.index.json") and "/" not in name


def is_configured(name: str) -> bool:
    """Whether a file's name says that it holds the weights of the config beside it."""
    return name.partition(".")[0].partition("-0")[0] in _STEMS


def find_weights(folder: Path, names: Collection[str]) -> Weights:
    """Choose among the names of a folder's files, of which only JSON ones need be on disk."""
    own = sorted(name for name in names if "/" not in name and not name.startswith("."))
    indexes = [name for name in own if is_index(name)]
    whole = folder / WEIGHTS
    # As in transformers, a whole `model.safetensors` goes before an index.
    if WEIGHTS in own and not (indexes and whole.is_symlink() and not whole.exists()):
        return _with_additions(folder, own) or Weights([WEIGHTS])
    if indexes:
        index = INDEX if INDEX in indexes else indexes[0]
        listed = read_index(folder / index)
        return Weights(sorted(set(listed.values())), index, listed)
    if not (shards := [name for name in own if name.endswith(".safetensors")]):
        raise _no_weights(folder, names)
    shards = _one_model(folder, shards)
    for shard in shards:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", shard):
            stem, number, rest, total = numbered.groups()
            from_one = f"{stem}{'0' * len(number)}{rest}" not in own
            for other in (int(number) - 1, int(number) + 1):
                neighbour = f"{stem}{other:0{len(number)}}{rest}"
                if 1 <= other < int(total) + from_one and neighbour not in own:
                    raise CheckpointError(f"{folder / neighbour} is missing")
    return Weights(shards)


def _with_additions(folder: Path, names: Collection[str]) -> Weights | None:
    """An index may list `model.safetensors` with more files, such as a head that predicts ahead."""
    try:
        listed = read_index(folder / INDEX)
    except CheckpointError:  # there is none, or it is a leftover that the model does not need
        return None
    files = set(listed.values())
    return Weights(sorted(files), INDEX, listed) if {WEIGHTS} < files <= set(names) else None


def _one_model(folder: Path, files: list[str]) -> list[str]:
    """Without an index, files belong together if they are numbered alike or a config says so."""
    if all(map(VARIANT.search, files)):  # each holds the whole model, so take the most precise
        for variant in ("fp32", "fp16", "bf16"):
            files = [name for name in files if f".{variant}" in name] or files
    series: dict[str, list[str]] = {}
    for name in files:
        stem = re.sub(r"([-_.]?\d+(-of-\d+)?)?\.safetensors$", "", name)
        series.setdefault(stem, []).append(name)
    if usual := [series[stem] for stem in _STEMS if stem in series]:
        return usual[0]
    if len(series) == 1 or "model_type" in (read_object(folder / CONFIG) or {}):
        return files
    raise CheckpointError(
        f"{folder} seems to hold several models: choose one with `file` ({and_more(files, 8)})"
    )


def _no_weights(folder: Path, names: Collection[str]) -> CheckpointError:
    inner = sorted({name.partition("/")[0] for name in names if name.endswith(".safetensors")})
    pickles = sorted(name for name in names if name.endswith(PICKLES))
    if inner := [name for name in inner if not name.startswith(".")]:
        what = "is a diffusers pipeline" if PIPELINE_INDEX in names else f"has no {WEIGHTS}"
        return CheckpointError(
            f"{folder} {what}: choose one of its parts with `subfolder` ({and_more(inner, 8)})"
        )
    if pickles:
        return CheckpointError(
            f"{folder} has no safetensors, only pickles such as {pickles[0]}. {PICKLE_HINT}"
        )
    return CheckpointError(f"{folder} has no {WEIGHTS} or other safetensors file")


def read_index(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    shards = (read_object(index) or {}).get("weight_map")
    if not (
        isinstance(shards, dict) and shards and all(isinstance(s, str) for s in shards.values())
    ):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    for shard in set(shards.values()):
        is_name = re.fullmatch(r"(\./)?[^/\\\0]+", shard) and not Path(shard).drive
        if not is_name or shard.endswith(".."):
            raise CheckpointError(f"{index} points outside its own folder, at {shard!r}")
        if not shard.endswith(".safetensors"):
            raise CheckpointError(f"{index} points at {shard!r}, which is not a safetensors file")
    return {name: shard.removeprefix("./") for name, shard in shards.items()}
