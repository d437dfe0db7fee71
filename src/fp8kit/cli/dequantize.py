"""`fp8kit dequantize`."""

from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._files import ModelDtype
from fp8kit.cli import options
from fp8kit.cli.progress import Progress
from fp8kit.cli.summary import print_summary


def dequantize(
    source: options.Source,
    out: options.Out,
    dtype: Annotated[
        ModelDtype,
        typer.Option(
            metavar="TYPE", help=f"What quantized weights become. {options.one_of(ModelDtype)}."
        ),
    ] = "bfloat16",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    copy: options.Copy = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Turn an FP8 or FP4 checkpoint of any dialect into a plain one."""
    with Progress() as progress:
        summary = checkpoint.dequantize(
            source,
            out,
            dtype=dtype,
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
    print_summary(summary, "Dequantized", dry_run)
