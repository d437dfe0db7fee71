"""Files that appear whole or not at all, even if the power fails."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fp8kit import _system
from fp8kit.checkpoint._files.safetensors import RawArray

PARTIAL = ".partial"
_FLUSH_EVERY = 32 << 20


@contextlib.contextmanager
def replacing(path: Path, staging: Path) -> Iterator[int]:
    """The descriptor of a new file in `staging`, which becomes `path` if all goes well."""
    # The name is unique because a worker that was given up for dead may still be writing.
    partial = staging / f".fp8kit-{os.urandom(8).hex()}{PARTIAL}"
    try:
        with partial.open("xb", buffering=0) as file:
            yield file.fileno()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_at(descriptor: int, words: RawArray, position: int) -> None:
    """Write all of a contiguous array."""
    rest = words.reshape(-1).view(np.uint8)
    while rest.size:
        count = _system.write_at(descriptor, rest.data, position)
        rest, position = rest[count:], position + count


def eager_writer(descriptor: int) -> Callable[[RawArray, int], None]:
    """`write_at` for a large file. The disk works while the rest is computed, not only after."""
    pending = 0

    def write(words: RawArray, position: int) -> None:
        nonlocal pending
        write_at(descriptor, words, position)
        pending += words.nbytes
        if pending > _FLUSH_EVERY:
            pending = 0
            _system.start_flush(descriptor)

    return write


def write_bytes(path: Path, content: bytes, staging: Path) -> None:
    """Replace a small file."""
    with replacing(path, staging) as descriptor:
        write_at(descriptor, np.frombuffer(content, np.uint8), 0)


def copy_file(path: Path, original: Path, staging: Path) -> None:
    """Replace a file with a copy of another, of any size."""
    with (
        original.open("rb") as reader,
        replacing(path, staging) as descriptor,
        os.fdopen(descriptor, "wb", closefd=False) as writer,
    ):
        shutil.copyfileobj(reader, writer)
