"""What the commands that write a checkpoint share: options, progress and the closing summary."""

import re
import sys
from collections import Counter
from typing import Annotated

import typer

from fp8kit.checkpoint import Summary
from fp8kit.checkpoint._results import describe
from fp8kit.cli.text import plain, size

Source = Annotated[str, typer.Argument(help="A folder, a safetensors file or a name on the Hub.")]
Out = Annotated[str, typer.Argument(help="A folder, or a .safetensors file.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Plan and check, and write nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Write a result that would load wrongly.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint at OUT.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the shards on a Dask cluster with shared storage."),
]


class Progress:
    """A bar that is redrawn on a terminal, and a line for every tenth in a log."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total if total else 100
        if (stage := percent if self._terminal else percent // 10) != self._shown:
            self._shown = stage
            line = f"[{'#' * (percent // 4):25}] {percent:3}%  {size(done):>8} of {size(total)}"
            end = "\r" if self._terminal and percent < 100 else "\n"
            print(line, end=end, file=sys.stderr, flush=True)


def print_summary(summary: Summary, verb: str, dry_run: bool) -> None:
    """Print the sizes, the layers skipped, the worst error and any warnings."""
    before, after = summary.source_bytes, summary.output_bytes
    dialect = "" if summary.dialect == "none" else f" ({summary.dialect})"
    lines = [
        f"{'Would write' if dry_run else 'Wrote'} {summary.out}{dialect}",
        f"{verb}: {len(summary.changed)} weights",
        f"Size: {size(before)} -> {size(after)} ({after / before:.0%})",
    ]
    if summary.resumed:
        lines.append(f"Resumed: {summary.resumed} of the shards were already finished")
    kinds = {name: (re.sub(r"\b\d+\b", "*", name), why) for name, why in summary.skipped.items()}
    counts = Counter(kinds.values())
    if counts:
        lines.append(f"Skipped: {len(kinds)}")
    for kind, name in {kind: name for name, kind in kinds.items()}.items():
        label = name if counts[kind] == 1 else f"{kind[0]} x{counts[kind]}"
        lines.append(f"  {label} ({kind[1]})")
    if summary.errors:
        worst = max(summary.errors, key=summary.errors.__getitem__)
        lines.append(f"Worst error: {summary.errors[worst]:.2%} (relative RMS) in {worst}")
    lines += [f"Warning: {line}" for line in describe(summary.warnings)]
    print("\n".join(map(plain, lines)))
