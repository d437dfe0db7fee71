"""Where a checkpoint is, as a user names it."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from fp8kit.checkpoint._files import hub
from fp8kit.checkpoint._files.paths import PathLike, expanded


class Location(NamedTuple):
    """A path or a name on the Hub, with the options that pick a part of it."""

    path: PathLike
    revision: str | None = None
    subfolder: str | None = None
    file: str | None = None
    copy: str | Sequence[str] = ()

    @property
    def options(self) -> dict[str, str]:
        """Those that were given."""
        return {key: value for key, value in self._asdict().items() if value and key != "path"}

    @property
    def globs(self) -> tuple[str, ...]:
        """`copy`: the further files of the folder that a result is to have."""
        globs = (self.copy,) if isinstance(self.copy, str) else self.copy
        if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
            raise TypeError(f"`copy` must be a string or a list of strings; got {self.copy!r}")
        for glob in globs:
            if _leads_out(PurePath(glob)):
                raise ValueError(f"`copy` takes globs relative to the model's folder; got {glob}")
        return tuple(PurePath(glob).as_posix() for glob in globs)

    def resolve(self, whole: bool = False) -> tuple[Path, list[str] | None]:
        """The folder or file on disk; and for a model on the Hub, its folder's files there.

        With `whole`, a pipeline on the Hub is fetched with all its parts.
        """
        for option in ("revision", "subfolder", "file"):
            value = getattr(self, option)
            if not (value is None or isinstance(value, str)):
                raise TypeError(f"`{option}` must be a string; got {value!r}")
        inner = PurePosixPath(PurePath(self.subfolder or "", self.file or "").as_posix())
        if _leads_out(PurePath(inner)):
            raise ValueError(f"`subfolder` and `file` must lie inside the model; got {inner}")
        root, name, on_hub = expanded(self.path), os.fspath(self.path), None
        if os.path.lexists(root):
            if self.revision is not None:
                raise ValueError(f"`revision` is for a name on the Hub, and {name} is a path here")
            path = root / inner
        elif not hub.could_name_a_model(name):
            raise FileNotFoundError(f"{root} does not exist")
        elif self.file:
            folder, on_hub = hub.download(name, self.revision, inner.parent, inner.name, self.globs)
            path = folder / inner.name
        else:
            path, on_hub = hub.download(name, self.revision, inner, None, self.globs, whole)
        if not os.path.lexists(path):
            why = "" if on_hub is None else " in the cache, and the Hub cannot be reached"
            raise FileNotFoundError(f"{path} does not exist{why}")
        return path.absolute(), on_hub


def _leads_out(path: PurePath) -> bool:
    return bool(path.anchor) or ".." in path.parts
