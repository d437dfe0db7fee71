"""The files of a model's folder, the links that leave it, and the globs that pick files."""

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path


def names_in(folder: Path, enters: Callable[[str], bool] = lambda name: False) -> list[str]:
    """The files in a folder and its subfolders, by their names relative to it.

    Hidden subfolders, and links to folders elsewhere, are listed as "name/" unless `enters` takes
    their name.
    """
    found = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        above = Path(parent).relative_to(folder)
        found += [(above / name).as_posix() for name in files]
        walked = {(folder / each).resolve() for each in (above, *above.parents)}
        for own in list(subfolders):
            name, target = (above / own).as_posix(), Path(parent, own).resolve()
            is_loop = any(each.is_relative_to(target) for each in walked)
            is_near = any(target.is_relative_to(each) for each in walked)
            if is_loop or not ((is_near and not own.startswith(".")) or enters(name)):
                subfolders.remove(own)
                found.append(f"{name}/")
    return found


def leaves(folder: Path, name: str) -> bool:
    """Whether a name leads out of a folder by a link, other than to a file of the Hub's cache."""
    path = folder / name
    if not path.exists() or path.resolve().is_relative_to(folder.resolve()):
        return False
    # The cache keeps each file's content in a folder named `blobs`, and links to it from there.
    while path.is_file() and path.is_symlink():
        path = path.parent / path.readlink()
        if path.parent.resolve().name == "blobs":
            return False
    return True


def matches(glob: str, name: str) -> bool:
    """Whether a glob picks a file or a folder above it. As in a shell, `*` skips hidden names."""
    return _matches(glob.split("/"), name.split("/"))


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    if not (pattern and parts):
        return not pattern and not any(part.startswith(".") for part in parts)
    is_seen = pattern[0].startswith(".") or not parts[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (is_seen and _matches(pattern, parts[1:]))
    is_same = parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])
    return is_seen and is_same and _matches(pattern[1:], parts[1:])


def spelled_out(globs: Iterable[str], name: str) -> bool:
    """Whether one of the globs names this file or folder without a wildcard."""
    return any(f"{glob}/".startswith(f"{name}/") for glob in globs)
