"""Keeps other runs away from a result's place."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._writing.output import hidden_path


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Raise if another run is writing `out`. A block that writes nothing leaves no new folder."""
    path = hidden_path(out, ".fp8kit-lock")
    made = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended just now has removed the file that was opened here.
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise CheckpointError(f"another run is writing {out}")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # they are not empty
                for folder in made:
                    folder.rmdir()
