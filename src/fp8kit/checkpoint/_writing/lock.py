"""Keeps other runs away from a result's place."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fp8kit._system import lock_file
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._writing.output import hidden_path


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Raise if another run is writing `out`. A block that writes nothing leaves no new folder."""
    path = hidden_path(out, ".fp8kit-lock")
    made = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with lock_file(path) as is_ours:
            if not is_ours:
                raise CheckpointError(f"another run is writing {out}")
            yield
    finally:
        with contextlib.suppress(OSError):  # they are not empty
            for folder in made:
                folder.rmdir()
