"""`fp8kit quantize`."""

from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import Dialect
from fp8kit.checkpoint._writing.nearest import Scales
from fp8kit.cli import options
from fp8kit.cli.progress import Progress
from fp8kit.cli.summary import print_summary


def quantize(
    source: options.Source,
    out: options.Out,
    scheme: Annotated[
        SchemeName | None,
        typer.Option(help="By default channel; block for --dialect fp8, and tensor for comfyui."),
    ] = None,
    dialect: Annotated[
        Dialect | None,
        typer.Option(help="By default compressed-tensors if that loads, or comfyui for a file."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Keep these modules: a glob, or re:REGEX. Repeatable."
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Quantize these, though kept by default. Repeatable."),
    ] = None,
    scales: Annotated[
        Scales | None,
        typer.Option(help="From each block's max, or the least error. By default search for FP4."),
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Tell loaders not to quantize activations.")
    ] = False,
    rehearse: options.Rehearse = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Turn a model into an FP8 or FP4 checkpoint. Run it again to resume."""
    summary = checkpoint.quantize(
        source,
        out,
        scheme=scheme,
        dialect=dialect,
        skip=skip or (),
        include=include or (),
        scales=scales,
        weights_only=weights_only,
        rehearse=rehearse,
        revision=revision,
        subfolder=subfolder,
        file=file,
        dry_run=dry_run,
        force=force,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=Progress(),
    )
    print_summary(summary, "Quantized", dry_run)
