"""Takes the paths of a user's machine out of what is saved. They name people and projects."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath, PureWindowsPath
from typing import Any

# How a path starts that is absolute, or leaves the current folder, on any system.
_START = r"(?:/(?=[^\s/]+/)|~[\w-]*/|\.\.[/\\]|file://|[A-Za-z]:[/\\]|\\\\(?=[\w.$?-]+\\))"
_FOLDERS = r"""(?:\?\\[A-Za-z]:\\)?(?:[^\\/\n"'`:*?<>|]+\\)+"""  # on Windows, with any spaces
_IN_TEXT = re.compile(
    rf"""(?<![^\s"'`=(\[]){_START}(?:(?<=\\){_FOLDERS})?[^\s"'`,;()\[\]<>]+(?<!\\)"""
)
_HOME = re.compile(r"/home/|/Users/|/root/|[A-Za-z]:[/\\]+Users\b")
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]\w+[/\\]?$")

# Where a library notes what it loaded. It notes that afresh each time that it loads a model.
_ORIGINS = re.compile(
    r"_?name_or_path|cache_dir|(tokenizer|vocab|merges|special_tokens_map|added_tokens)_file"
)
# Text of the model's own, which may look like a path: the label "/music/genre", or a token.
_MODELS_TEXT = re.compile(
    r".*(labels?|label2id|label_names|_tokens?|tokens_decoder|template|prompts?|regex|pattern)"
)


def is_path(text: str) -> bool:
    """Whether a whole value is a path that says where something is on a machine."""
    return bool(re.match(_START, text)) and "\n" not in text


def is_hub_name(text: str) -> bool:
    """Whether a value has the form of a name on the Hub."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII))


def hub_name_of(path: str) -> str | None:
    """The name of the model that a folder in the Hub's cache holds."""
    return found[1].replace("--", "/") if (found := _IN_HUB_CACHE.search(path)) else None


def shortened(path: str) -> str:
    """A model's name on the Hub if the path shows it, and otherwise the path's last part."""
    return hub_name_of(path) or PureWindowsPath(path).name  # which splits at either slash


def paths_in_text(text: str) -> list[str]:
    """What looks like a path in free text, which ends at a space unless a backslash follows."""
    return [path.rstrip(".:") for path in _IN_TEXT.findall(text)]


def text_without_paths(text: str) -> str:
    """A value with each path in it shortened."""
    return shortened(text) if is_path(text) else _IN_TEXT.sub(lambda m: shortened(m[0]), text)


def without_paths(value: Any, key: str = "") -> Any:
    """A config without its notes of where it was loaded from, and with other paths shortened."""
    if _is_models_text(key, value):
        return value
    if isinstance(value, dict):
        return {k: without_paths(v, k) for k, v in value.items() if not _is_local_origin(k, v)}
    if isinstance(value, list):
        return [without_paths(item, key) for item in value]
    return text_without_paths(value) if isinstance(value, str) else value


def paths_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The key and the value of each path that `without_paths` takes out of a config."""
    if _is_models_text(key, value):
        return
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            yield from paths_in(item, inner)
    elif isinstance(value, str) and (is_path(value) or _is_local_origin(key, value)):
        yield key, value
    elif isinstance(value, str):
        yield from ((key, path) for path in paths_in_text(value))


def _is_models_text(key: str, value: Any) -> bool:
    return bool(_MODELS_TEXT.fullmatch(key)) and not (isinstance(value, str) and _HOME.match(value))


def is_origin(key: str) -> bool:
    """Whether a config's key only notes where something was loaded from."""
    return bool(_ORIGINS.fullmatch(key))


def _is_local_origin(key: str, value: Any) -> bool:
    if not (is_origin(key) and isinstance(value, str) and value):
        return False
    if key.endswith("name_or_path"):
        return not (is_hub_name(value) or hub_name_of(value))
    return bool(re.search(r"[/\\]", value))


def public_name(typed: str, subfolder: str | None, is_on_hub: bool) -> str:
    """What a model may be called in saved files: as it was typed, unless that shows its place."""
    if is_on_hub:
        return "" if subfolder else typed
    path = PurePath(typed, subfolder or "")
    if path.anchor or typed.startswith("~") or os.pardir in path.parts:
        return hub_name_of(str(path)) or ""
    return path.as_posix()
