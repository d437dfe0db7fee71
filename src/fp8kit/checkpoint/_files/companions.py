"""Which of a folder's other files go along with its weights, and which deserve a warning."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fp8kit.checkpoint._files import folders

CARD = "README.md"
MODULES = "modules.json"  # sentence-transformers' list of subfolders

# What loaders read besides the weights.
_SETTINGS = re.compile(
    r"(\w*(generation|tokenizer|processor|adapter|sentence_\w+|quant\w*)_)?config\.json"
    r"|(config_sentence_transformers|params|modules|model_index|normalizer|tekken)\.json"
    r"|(special_tokens_map|added_tokens|(target|entity)_vocab|vocab-(src|tgt))\.json|bpe\.codes"
    r"|(tokenizer|vocab|merges|chat_template)(\.\d+)*\.(json|txt|bpe)|tokenizer\.model\.v\d\w*"
    r"|.*\.(model|spm|tiktoken|jinja)"
)
# Files that only say how the source was quantized, which is untrue of a result.
_DECLARATIONS = re.compile(r"(hf_)?quant\w*_config\.json|recipe\.yaml")
# The same weights for other runtimes, and what a trainer leaves behind.
_COPIES = re.compile(
    r"((pytorch|tf|flax|rust|diffusion_pytorch|diffusion_flax)_model|model|consolidated)"
    r"(\.safetensors|[-_.](fp|bf)\d+|\.(non_)?ema|-\d+-of-\d+|\.\d+(?=\.pth))*\.\w+"
    r"|((en|de)coder_\w*)?model\w*\.onnx(_data)?|.*\.(gguf|tflite|nemo)|.*\.index\.(\w+\.)?json"
    r"|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+"
)
_NEEDLESS_FOLDERS = re.compile(
    r"onnx|openvino|coreml|metal|original|runs|checkpoint-\d+|__pycache__|lost\+found"
)
_ARCHIVES = re.compile(
    r".*(\.(zip|tar|gz|tgz|bz2|xz|zst|7z|rar|bak|backup|old|orig|tmp|part|incomplete)|~)"
    r"|.*\.(safetensors|bin)[. _-](?!index\.).*",
    re.IGNORECASE,
)
_TEXT = (".json", ".jinja", ".py", ".txt", ".yaml", ".model", ".tiktoken")
_ILLUSTRATIONS = (".md", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".mp4")


class Companions(NamedTuple):
    """Names relative to the folder. Each that is left out comes with what it is."""

    carried: list[str]
    left_out: dict[str, str]


def is_setting(name: str) -> bool:
    """Whether loaders read a file of this name, which holds no weights."""
    return bool(_SETTINGS.fullmatch(PurePosixPath(name).name))


def names_in(folder: Path) -> list[str]:
    """The files in a folder and its subfolders, less the hidden and the needless ones."""
    found, seen = [], set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        subfolders[:] = [
            name
            for name in subfolders
            if not (name.startswith(".") or _NEEDLESS_FOLDERS.fullmatch(name))
            and not any(Path(s).is_relative_to(Path(parent, name).resolve()) for s in seen)
        ]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return found


def sort(folder: Path, names: Iterable[str], weights: Collection[str]) -> Companions:
    """Decide on each of `names` but the `weights` that were read. They need not be on disk yet."""
    listed, modules = set(names), _module_folders(folder)
    heavy = {name.partition("/")[0] for name in listed if name.endswith(folders.ANY_WEIGHTS)}
    series = set(map(_series, weights))
    sorted_ = Companions([], {})
    for name in sorted(listed.difference(weights)):
        path, top = PurePosixPath(name), name.partition("/")[0]
        is_weights = name.endswith(folders.ANY_WEIGHTS) or ".index." in name
        if any(part.startswith(".") for part in path.parts):
            continue
        if _ARCHIVES.fullmatch(path.name) and not name.endswith(".safetensors"):
            sorted_.left_out[name] = "an archive or a backup"
        elif top in modules:
            if not (
                path.suffix in folders.PICKLES and f"{path.parent}/{folders.WEIGHTS}" in listed
            ):
                sorted_.carried.append(name)
        elif top != name:
            if _NEEDLESS_FOLDERS.fullmatch(top) or path.suffix.lower() in _ILLUSTRATIONS:
                continue
            if top in heavy:
                sorted_.left_out[f"{top}/"] = "a folder with weights of its own"
            elif path.suffix in _TEXT:
                sorted_.carried.append(name)
            else:
                sorted_.left_out[f"{top}/"] = "a folder of which only the text files are copied"
        elif is_weights:
            if _series(name) in series:
                sorted_.left_out[name] = "a shard that was not read with the others"
            elif not _COPIES.fullmatch(name):
                sorted_.left_out[name] = "a file of weights that are not the model's own"
        elif not _DECLARATIONS.fullmatch(name):
            sorted_.carried.append(name)
    return sorted_


def _series(name: str) -> str:
    """What the names of a model's shards have in common."""
    return re.sub(r"\d+(?=-of-\d+)", "#", name)


def _module_folders(folder: Path) -> set[str]:
    modules = folders.read_json(folder / MODULES)
    entries = modules if isinstance(modules, list) else []
    paths = (entry.get("path") for entry in entries if isinstance(entry, dict))
    return {path.partition("/")[0] for path in paths if isinstance(path, str) and path}
