"""The type in which transformers runs a model."""

from collections.abc import Mapping
from typing import Any

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._files import FileTensor, Source

_KEYS = ("dtype", "torch_dtype")  # the second is the older


def stated_dtype(config: Mapping[str, Any] | None) -> str | None:
    """The type that a config declares for the whole model."""
    return next((str(config[key]) for key in _KEYS if config and config.get(key)), None)


def loaded_dtype(source: Source, stored: Mapping[str, FileTensor]) -> str:
    """That of the config, or else that of the first wide tensor in the first file."""
    if stated := stated_dtype(source.config):
        return stated
    wide = [tensor for tensor in stored.values() if tensor.element in FLOATS]
    return str(min(wide, key=lambda each: (each.path, each.name)).element) if wide else "float32"


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A config of transformers that declares this type, for its language model too."""

    def replaced(part: Mapping[str, Any]) -> dict[str, Any]:
        return {key: dtype if key in _KEYS else value for key, value in part.items()}

    changed = replaced(config) | ({} if config.keys() & _KEYS else {"dtype": dtype})
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = replaced(text)
    return changed
