"""Paths as users type them."""

import os
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def expanded(location: PathLike) -> Path:
    """A path with `~` replaced. An empty one, as from an unset variable, is not taken for `.`."""
    if not os.fspath(location):
        raise ValueError("a path is empty: write . for the current folder")
    return Path(os.path.expanduser(location))  # noqa: PTH111 (Path's raises on an unknown user)
