"""Live progress bars for a terminal, drawn by rich."""

import math
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_FRAMES = 0.1


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """Never hide the cursor: a run that is killed or suspended could not bring it back."""
        return False


class Bars:
    """A bar for each stage under way. Finished bars stay on the screen, and are not redrawn."""

    def __init__(self, terminal: Any) -> None:
        self._console = _Console(file=terminal, force_terminal=True, force_interactive=True)
        self._live: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._percents: dict[str, float] = {}
        self._drawn_at = -math.inf

    def show(self, stage: str, label: str, percent: float) -> None:
        """Move a stage's bar. Only one thread at a time may call this."""
        if self._percents.get(stage) == percent:
            return
        self._percents[stage] = percent
        if self._live is None:
            self._live = self._new_live()
            self._live.start()
        whole = int(percent)  # rounded down, so that only a finished stage shows 100%
        if stage not in self._tasks:
            self._tasks[stage] = self._live.add_task(label, completed=whole, whole=whole)
        self._live.update(self._tasks[stage], description=label, completed=percent, whole=whole)
        if self._live.finished:
            self.close()
        elif time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_FRAMES:
            self._live.refresh()
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        """Draw the bars as they stand, and move to the line below them."""
        if self._live is not None:
            self._live.stop()
        self._live, self._tasks = None, {}

    def _new_live(self) -> Progress:
        # It starts no thread, and leaves sys.stdout and sys.stderr as they are.
        return Progress(
            BarColumn(25),
            TextColumn("{task.fields[whole]:3}%"),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            speed_estimate_period=600,  # seconds; calibrating one layer may take minutes
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
