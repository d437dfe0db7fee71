"""How far a run has come."""

import os
import sys
from pathlib import Path

from fp8kit.cli.text import size


class Progress:
    """A bar that is redrawn on a terminal, and a line for every tenth in a log.

    It counts bytes, unless it is given the name of a stage.
    """

    def __init__(self, stage: str = "") -> None:
        self._stage = stage
        self._terminal = sys.stderr.isatty()
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total if total else 100
        if (step := percent if self._terminal else percent // 10) != self._shown:
            self._shown = step
            label = self._stage or f"{size(done):>8} of {size(total)}"
            line = f"[{'#' * (percent // 4):25}] {percent:3}%  {label}"
            end = "\r" if self._terminal and percent < 100 else "\n"
            try:
                print(line, end=end, file=sys.stderr, flush=True)
            except OSError:  # whoever read it has gone, which is no reason to end the run
                mute_stderr()


def mute_stderr() -> None:
    """Drop all that is written to stderr from now on."""
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
