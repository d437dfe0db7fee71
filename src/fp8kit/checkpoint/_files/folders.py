"""Which files of a model's folder are its weights, and which travel with them."""

import json
import re
from pathlib import Path
from typing import Any

from fp8kit.checkpoint._files.safetensors import LARGEST_HEADER
from fp8kit.checkpoint._results import CheckpointError

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNFINISHED = ".fp8kit-unfinished"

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

# These say how the source was quantized, which is untrue of a result.
_NOT_CARRIED = (CONFIG, MODELOPT_CONFIG, "recipe.yaml")


def parse_object(text: bytes | str, where: object) -> dict[str, Any]:
    """A JSON object."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{where} must hold a JSON object; it holds {type(parsed).__name__}")
    return parsed


def read_object(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or `None` if there is no such file."""
    if not (path.is_symlink() or path.exists()):
        return None
    if require_file(path).stat().st_size > LARGEST_HEADER:
        raise CheckpointError(f"{path} is over the limit of {LARGEST_HEADER} bytes")
    return parse_object(path.read_bytes(), path)


def require_file(path: Path) -> Path:
    """Raise unless a path leads to a regular file."""
    if path.is_file():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is not a regular file")
    link = f": it links to {path.readlink()}, which does not exist" if path.is_symlink() else ""
    raise CheckpointError(f"{path} is missing{link}")


def find_index(folder: Path) -> Path | None:
    """The index that counts. As in transformers, a whole `model.safetensors` goes before one."""
    if (folder / WEIGHTS).exists():
        return None
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    return folder / INDEX if folder / INDEX in indexes else next(iter(indexes), None)


def read_index(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    shards = (read_object(index) or {}).get("weight_map")
    if not (
        isinstance(shards, dict) and shards and all(isinstance(s, str) for s in shards.values())
    ):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    for shard in set(shards.values()):
        if not re.fullmatch(r"(\./)?[^/\\\0]+", shard) or shard.endswith(".."):
            raise CheckpointError(f"{index} points outside its own folder, at {shard!r}")
        if not shard.endswith(".safetensors"):
            raise CheckpointError(f"{index} points at {shard!r}, which is not a safetensors file")
    return {name: shard.removeprefix("./") for name, shard in shards.items()}


def unindexed_shards(folder: Path) -> list[Path]:
    """The weights of a folder that has no index."""
    if (folder / WEIGHTS).is_symlink() or (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    shards = sorted(folder.glob("[!.]*.safetensors"))
    if not shards:
        if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in PICKLES):
            raise CheckpointError(
                f"{folder} has no safetensors, only pickles such as {pickles[0]}. {PICKLE_HINT}"
            )
        inner = sorted({path.parent.name for path in folder.glob("[!.]*/*.safetensors")})
        hint = f": name one of its folders ({', '.join(inner)})" if inner else ""
        raise CheckpointError(f"{folder} has no {WEIGHTS} or other safetensors file{hint}")
    for shard in shards:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", shard.name):
            stem, number, rest, total = numbered.groups()
            for other in (int(number) - 1, int(number) + 1):
                if 1 <= other < int(total) + (not list(folder.glob(f"*-{'0' * len(number)}-of-*"))):
                    require_file(folder / f"{stem}{other:0{len(number)}}{rest}")
    return shards


def companions(folder: Path) -> dict[str, Path]:
    """Tokenizers, licences and code, by relative name. Subfolders with weights are left out."""
    files = []
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            if not path.name.endswith(ANY_WEIGHTS) and path.name not in _NOT_CARRIED:
                files.append(require_file(path))
        elif not any(p.name.endswith((*ANY_WEIGHTS, UNFINISHED)) for p in path.iterdir()):
            inner = sorted(path.glob("[!.]*"))
            files += [p for p in inner if p.suffix in (".json", ".jinja", ".py") and p.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in files}
