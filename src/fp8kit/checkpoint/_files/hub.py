"""Models on the Hugging Face Hub, through its cache."""

import glob
import re
from pathlib import Path

from fp8kit.checkpoint._files import folders
from fp8kit.checkpoint._results import CheckpointError


def could_name_a_model(text: str) -> bool:
    """Whether a path that does not exist is worth asking the Hub about."""
    named = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII)
    return bool(named) and not text.endswith(folders.ANY_WEIGHTS)


def download(name: str) -> Path:
    """The cached folder of a model, with one copy of its weights and their companions."""
    import huggingface_hub

    def fetch(allow: list[str], ignore: list[str], revision: str | None = None) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=allow, ignore_patterns=ignore
            )
        )

    others = [f"*{end}" for end in folders.ANY_WEIGHTS if end != ".index.json"]
    try:
        folder = fetch(["*"], ["*/*", ".*", *others])
        rest = [folders.WEIGHTS, "additional_chat_templates/*", "[0-9]_Pooling/config.json"]
        fetch(rest, [], folder.name)
        if index := folders.find_index(folder):
            fetch([*map(glob.escape, set(folders.read_index(index).values()))], [], folder.name)
        elif not (folder / folders.WEIGHTS).exists():
            fetch(["*.safetensors"], ["*/*"], folder.name)
    except CheckpointError:
        raise
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        reason = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{name} is not a folder or file here, and could not be fetched from the Hub: {reason}"
        ) from error
    if not any(folder.glob("*.safetensors")):
        raise CheckpointError(
            f"{name} has no safetensors file at its top level. {folders.PICKLE_HINT}"
        )
    return folder
