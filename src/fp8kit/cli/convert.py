"""`fp8kit convert`."""

from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._dialects.registry import Dialect
from fp8kit.cli import options
from fp8kit.cli.progress import Progress
from fp8kit.cli.summary import print_summary


def convert(
    source: options.Source,
    out: options.Out,
    dialect: Annotated[Dialect, typer.Option(metavar="NAME", help=f"{options.one_of(Dialect)}.")],
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    copy: options.Copy = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Write an FP8 or FP4 checkpoint in another dialect, with the same values."""
    with Progress() as progress:
        summary = checkpoint.convert(
            source,
            out,
            dialect=dialect,
            revision=revision,
            subfolder=subfolder,
            file=file,
            copy=copy or (),
            dry_run=dry_run,
            force=force,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress.report_bytes,
        )
    print_summary(summary, "Converted", dry_run)
