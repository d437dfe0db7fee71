"""Notices that a file was replaced or rewritten. Tensors are read by offset, long after headers."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fp8kit.checkpoint._results import CheckpointError


class SourceChangedError(CheckpointError):
    """What was read of a source cannot be trusted."""


class Stamp(NamedTuple):
    """What identifies one version of a file."""

    size: int
    modified: int
    inode: int


def stamp(path: Path) -> Stamp | None:
    """None if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)


def require_unchanged(stamps: Mapping[Path, Stamp | None], same_machine: bool = True) -> None:
    """Raise if a file differs from its stamp. Two machines may number one file's inode apart."""
    for path, then in stamps.items():
        if (now := stamp(path)) != then and (
            same_machine or not now or not then or now[:2] != then[:2]
        ):
            raise SourceChangedError(
                f"{path} has changed since it was opened: start again once nothing writes to it"
            )


def identity(path: Path, follow: bool = True) -> object:
    """The same for every spelling of one place, such as another case, mount or network name."""
    with contextlib.suppress(OSError):
        if (status := path.stat(follow_symlinks=follow)).st_ino:  # some file systems give 0
            return status.st_dev, status.st_ino
    return path.resolve() if follow else path.parent.resolve() / path.name
