"""`fp8kit dequantize`."""

from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._dequantize import Dtype
from fp8kit.cli import writing


def dequantize(
    source: writing.Source,
    out: writing.Out,
    dtype: Annotated[Dtype, typer.Option(help="The type that FP8 weights become.")] = "bfloat16",
    dry_run: writing.DryRun = False,
    overwrite: writing.Overwrite = False,
    scheduler: writing.Scheduler = None,
) -> None:
    """Turn an FP8 checkpoint of any dialect into a plain one."""
    summary = checkpoint.dequantize(
        source,
        out,
        dtype=dtype,
        dry_run=dry_run,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=writing.Progress(),
    )
    writing.print_summary(summary, "Dequantized", dry_run)
