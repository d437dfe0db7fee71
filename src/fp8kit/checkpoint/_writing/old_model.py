"""What `overwrite` removes from a folder: all that a loader would read along with the new model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fp8kit.checkpoint._files import companions, folders

_TEMPLATES = "additional_chat_templates"
_GENERATION = "custom_generate/generate.py"  # transformers runs it although no config names it
_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_model|adapter_model|model|consolidated)\b.*\.(safetensors|bin|pth)"
    r"|.*-\d+-of-\d+\.safetensors|.*\.index\.(\w+\.)?json|recipe\.yaml"
    r"|tf_model\.h5|flax_model\.msgpack"
)


def old_files(folder: Path, new: Iterable[str]) -> list[Path]:
    """The files that bear the `new` names or belong to an earlier model, in the order of removal.

    A safetensors file of an unusual name counts only where a config or an index shows that the
    folder is one model's. Otherwise the folder may be a collection.
    """
    names = list(new)
    found = [folder / name for name in (*names, _GENERATION)]
    for inner in dict.fromkeys([".", _TEMPLATES, *(str(PurePosixPath(n).parent) for n in names)]):
        files = [path for path in sorted((folder / inner).glob("[!.]*")) if not path.is_dir()]
        configs = folders.CONFIG, folders.MISTRAL_CONFIG
        is_one_model = any(path.name in configs or folders.is_index(path.name) for path in files)
        found += [
            path
            for path in files
            if companions.is_setting(path.name)
            or _WEIGHTS.fullmatch(path.name)
            or (is_one_model and path.suffix == ".safetensors")
        ]
    present = {_own(path, folder) for path in found if path.is_symlink() or path.exists()}
    # Unusual shards go before the files that identify them, so that a kill cannot orphan them.
    return sorted(present, key=lambda path: (_rank(path), path))


def _own(path: Path, folder: Path) -> Path:
    """The files of a linked subfolder may serve other models too, so the link goes instead."""
    parents = (folder / parent for parent in reversed(path.relative_to(folder).parents[:-1]))
    return next(filter(Path.is_symlink, parents), path)


def _rank(path: Path) -> int:
    is_unusual = path.suffix == ".safetensors" and not _WEIGHTS.fullmatch(path.name)
    return 0 if is_unusual else 1 if path.name == folders.CONFIG else 2
