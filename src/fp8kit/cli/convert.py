"""`fp8kit convert`."""

from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._dialects import Dialect
from fp8kit.cli import writing


def convert(
    source: writing.Source,
    out: writing.Out,
    dialect: Annotated[Dialect, typer.Option(help="The dialect to write.")],
    dry_run: writing.DryRun = False,
    force: writing.Force = False,
    overwrite: writing.Overwrite = False,
    scheduler: writing.Scheduler = None,
) -> None:
    """Write an FP8 checkpoint in another dialect, with the same values."""
    summary = checkpoint.convert(
        source,
        out,
        dialect=dialect,
        dry_run=dry_run,
        force=force,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=writing.Progress(),
    )
    writing.print_summary(summary, "Converted", dry_run)
