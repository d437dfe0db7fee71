"""How far a run has come, on stderr."""

import os
import sys
import threading
from pathlib import Path
from typing import Protocol, Self

from fp8kit.cli.text import plain, size


class Progress:
    """Shows a live bar on a terminal, and a line for every tenth in a log.

    Any thread may report. Leaving the `with` block ends the bar's line, so that a summary or an
    error starts on its own, and later reports are dropped.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: _Display | None = None
        self._is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_over = True
            if self._display:
                self._display.close()

    def report_bytes(self, done: int, total: int) -> None:
        """The callback of a verb that counts bytes."""
        self._show("", f"{size(done):>8} of {size(total)}", done, total)

    def report_stage(self, stage: str, done: int, total: int) -> None:
        """The callback of a verb that has named stages."""
        self._show(stage, plain(stage), done, total)

    def _show(self, stage: str, label: str, done: int, total: int) -> None:
        with self._lock:
            if not self._is_over:
                self._display = self._display or _new_display()
                self._display.show(stage, label, 100 * done / total if total else 100)


class _Display(Protocol):
    def show(self, stage: str, label: str, percent: float) -> None: ...
    def close(self) -> None: ...


def _new_display() -> _Display:
    stream = _Stderr()
    if not stream.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return _Log(stream)
    from fp8kit.cli.progress_bars import Bars  # which imports rich, and a log does not need that

    return Bars(stream)


class _Stderr:
    """`sys.stderr`, except that losing its reader is no reason to end the run."""

    @property
    def encoding(self) -> str:
        return sys.stderr.encoding

    def isatty(self) -> bool:
        return not sys.stderr.closed and sys.stderr.isatty()

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except (OSError, ValueError):  # a closed file raises the latter
            mute_stderr()

    def flush(self) -> None:
        """`write` has flushed already."""


class _Log:
    """A plain line for each tenth of a stage."""

    def __init__(self, stream: _Stderr) -> None:
        self._stream = stream
        self._tenths: dict[str, float] = {}

    def show(self, stage: str, label: str, percent: float) -> None:
        if self._tenths.get(stage) != percent // 10:
            self._tenths[stage] = percent // 10
            self._stream.write(f"[{'#' * int(percent // 4):25}] {int(percent):3}%  {label}\n")

    def close(self) -> None:
        """Every line is whole already."""


def mute_stderr() -> None:
    """Drop all that is written to stderr from now on."""
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
