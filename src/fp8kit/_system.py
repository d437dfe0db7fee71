"""All that fp8kit does in one way on POSIX systems and in another on Windows."""

import contextlib
import os
import re
import shlex
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform == "win32":
    _position = threading.Lock()  # threads share a descriptor's place in its file

    def at_fork(**handlers: Callable[[], object]) -> None:
        """Windows has no fork."""

    def open_to_read(path: Path) -> int:
        return os.open(path, os.O_RDONLY | os.O_BINARY)

    def read_at(descriptor: int, into: memoryview, position: int) -> int:
        with _position, os.fdopen(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(position)
            return file.readinto(into)

    def write_at(descriptor: int, content: memoryview, position: int) -> int:
        with _position:
            os.lseek(descriptor, position, os.SEEK_SET)
            return os.write(descriptor, content)

    def reserve(descriptor: int, size: int) -> None:
        """Windows would write that many zeros."""

    def sync_folder(folder: Path) -> None:
        """Windows cannot open a folder to flush it. NTFS journals its changes in order."""

    def is_link(path: Path) -> bool:
        is_marked = os.path.lexists(path) and path.lstat().st_reparse_tag
        return is_marked in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)

    def is_held(path: Path) -> bool:
        try:
            path.rename(path)
        except PermissionError:
            return True
        return path.is_file() and not os.access(path, os.W_OK)

    def shell_word(word: str) -> str:
        return word if re.fullmatch(r"[\w./:=\\-]+", word) else f'"{word}"'

else:

    def at_fork(**handlers: Callable[[], object]) -> None:
        """Takes the arguments of `os.register_at_fork`."""
        os.register_at_fork(**handlers)

    def open_to_read(path: Path) -> int:
        """A descriptor that reads bytes as they are."""
        return os.open(path, os.O_RDONLY)

    def read_at(descriptor: int, into: memoryview, position: int) -> int:
        """Read some bytes, from any thread, and return their count."""
        return os.preadv(descriptor, [into], position)

    def write_at(descriptor: int, content: memoryview, position: int) -> int:
        """Write some bytes, from any thread, and return their count."""
        return os.pwrite(descriptor, content, position)

    def reserve(descriptor: int, size: int) -> None:
        """Say how long a file will be. All of it must still be written."""
        os.ftruncate(descriptor, size)

    def sync_folder(folder: Path) -> None:
        """Make the renames and removals so far outlast any that follow."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def is_link(path: Path) -> bool:
        """Whether a path is a symbolic link or, on Windows, a junction."""
        return path.is_symlink()

    def is_held(path: Path) -> bool:
        """Whether a file cannot be replaced, as on Windows if it is open or read-only."""
        return False

    def shell_word(word: str) -> str:
        """A printable word, as this system's shell takes it."""
        return shlex.quote(word)


def start_flush(descriptor: int) -> None:
    """Have the disk take what is written so far, without waiting, where the system can."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[bool]:
    """Whether the lock was free. If so, it is held for the block, and its file then removed."""
    import filelock

    is_ours = False
    try:
        with path.open("ab") as file:
            # A holder that ended just now has removed the file that was opened here.
            with contextlib.suppress(FileNotFoundError):
                is_free = filelock.lock_descriptor(file.fileno(), blocking=False)
                is_ours = is_free and os.path.samestat(os.fstat(file.fileno()), path.stat())
            try:
                yield is_ours
            finally:
                if is_ours and sys.platform != "win32":
                    path.unlink(missing_ok=True)
    finally:
        if is_ours and sys.platform == "win32":  # where no file is removed while anyone has it open
            with contextlib.suppress(OSError):
                path.unlink()
