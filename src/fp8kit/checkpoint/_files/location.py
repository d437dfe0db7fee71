"""Where a checkpoint is, as a user names it."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fp8kit.checkpoint._files import hub
from fp8kit.checkpoint._files.paths import PathLike, expanded


class Location(NamedTuple):
    """A path or a name on the Hub, with the options that pick a part of it."""

    path: PathLike
    revision: str | None = None
    subfolder: str | None = None
    file: str | None = None

    @property
    def options(self) -> dict[str, str]:
        """Those that were given."""
        return {key: value for key, value in self._asdict().items() if value and key != "path"}

    def resolve(self) -> tuple[Path, list[str] | None]:
        """The folder or file on disk; and for a model on the Hub, its folder's files there."""
        for option, value in zip(self._fields[1:], self[1:], strict=True):
            if not (value is None or isinstance(value, str)):
                raise TypeError(f"`{option}` must be a string; got {value!r}")
        inner = PurePosixPath(self.subfolder or "", self.file or "")
        if inner.is_absolute() or ".." in inner.parts:
            raise ValueError(f"`subfolder` and `file` must lie inside the model; got {inner}")
        root, name, on_hub = expanded(self.path), os.fspath(self.path), None
        if os.path.lexists(root):
            if self.revision is not None:
                raise ValueError(f"`revision` is for a name on the Hub, and {name} is a path here")
            path = root / inner
        elif not hub.could_name_a_model(name):
            raise FileNotFoundError(f"{root} does not exist")
        elif self.file:
            folder, on_hub = hub.download(name, self.revision, inner.parent, inner.name)
            path = folder / inner.name
        else:
            path, on_hub = hub.download(name, self.revision, inner, None)
        if not os.path.lexists(path):
            why = "" if on_hub is None else " in the cache, and the Hub cannot be reached"
            raise FileNotFoundError(f"{path} does not exist{why}")
        return path.absolute(), on_hub
