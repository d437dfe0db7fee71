"""The files that a model's other files refer to: its code, its modules and its card's pictures.

A file that is not on disk, or cannot be parsed, refers to nothing.
"""

import ast
import contextlib
import os
import posixpath
import re
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from fp8kit.checkpoint._files import folders, pipelines, usual_names
from fp8kit.checkpoint._results import CheckpointError

_MEDIA = r"png|jpe?g|gif|svg|webp|avif|mp4|webm|wav|mp3|flac"
# The target of a Markdown link, of an HTML attribute or of a widget's field.
_SHOWN = re.compile(
    rf"""(?:\]\(\s*<?|\]:\s+|(?:src|srcset|href)\s*=\s*["']?|(?:src|url):\s+["']?)"""
    rf"""([^\n"'<>()]{{1,500}}?\.(?:{_MEDIA}))\b""",
    re.IGNORECASE,
)


def module_folders(folder: Path) -> set[str]:
    """The subfolders that hold sentence-transformers' modules."""
    paths = (entry.get("path") for entry in _objects(_json(folder / usual_names.MODULES)))
    relative = (PurePath(os.path.normpath(p)) for p in paths if isinstance(p, str) and p)
    return {"" if path.anchor else path.as_posix().partition("/")[0] for path in relative}


def code_of_pipeline(folder: Path) -> list[str]:
    """Where diffusers looks for the classes of a pipeline and its parts. Few of these exist."""
    own = (_json(folder / folders.PIPELINE_INDEX) or {}).get("_class_name")
    files = [f"{part}/{module}.py" for part, module in pipelines.parts_in(folder).items()]
    return [*files, f"{own[0]}.py"] if own and isinstance(own, list) else files


def referred_to(folder: Path, name: str) -> set[str]:
    """The names of the files that the file `name` may need. Not all of them exist."""
    path, found = folder / name, list[str]()
    if name == usual_names.CARD and path.is_file():
        found += map(urllib.parse.unquote, _SHOWN.findall(path.read_text("utf-8", "replace")))
    elif name.endswith(".py") and path.is_file():
        found += _used_by_code(path)
    elif usual_names.is_config(name):
        classes = _classes(_json(path), name == usual_names.MODULES)
        found += (f"{each.rpartition('.')[0].replace('.', '/')}.py" for each in classes)
    return {posixpath.normpath(posixpath.join(posixpath.dirname(name), x)) for x in found}


def _json(path: Path) -> Any:
    with contextlib.suppress(CheckpointError):
        return folders.read_json(path)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Each JSON object within a value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item)


def _classes(config: Any, lists_modules: bool) -> Iterator[str]:
    """The classes that a config names as "module.Class"."""
    for entry in _objects(config):
        named = [entry.get("impl"), entry.get("type") if lists_modules else None]
        if isinstance(auto_map := entry.get("auto_map"), dict | list):
            for value in auto_map.values() if isinstance(auto_map, dict) else auto_map:
                named += value if isinstance(value, list) else [value]
        # "repository--module.Class" is often the model's own repository.
        yield from (each.rpartition("--")[2] for each in named if isinstance(each, str))


def _used_by_code(path: Path) -> Iterator[str]:
    """What a Python file imports, and the vocabularies that it declares. It is never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = "../" * (node.level - 1) or "./"
            for part in node.module.split(".") if node.module else ():
                yield from (f"{package}{part}.py", f"{package}{part}/__init__.py")
                package += f"{part}/"
            yield from (f"{package}{alias.name}.py" for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower() == "vocab_files_names":
                constants = (x.value for x in node.value.values if isinstance(x, ast.Constant))
                yield from (value for value in constants if isinstance(value, str))
