"""`fp8kit quantize`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from fp8kit import checkpoint
from fp8kit._spec.extras import models_lack
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import Dialect
from fp8kit.checkpoint._planning import Scales
from fp8kit.checkpoint._planning.mixes import REST
from fp8kit.cli import options
from fp8kit.cli.progress import Progress
from fp8kit.cli.summary import print_summary


def quantize(
    source: options.Source,
    out: options.Out,
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[PATTERN=]NAME",
            help=f"One of {', '.join(get_args(SchemeName))}. By default channel; block for "
            "--dialect fp8, or tensor if --static; tensor for comfyui. Repeat it for a mix: the "
            "first pattern that matches wins, and a bare NAME is for the rest.",
        ),
    ] = None,
    dialect: Annotated[
        Dialect | None,
        typer.Option(
            help="By default, the one that loads in the model's library; comfyui for a file."
        ),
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
    adapter: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Merge this LoRA adapter into the weights.")
    ] = None,
    scales: Annotated[
        Scales | None,
        typer.Option(help="From each block's max, or the least error. By default search for FP4."),
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Tell loaders not to quantize activations.")
    ] = False,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Run the model, to round with less error.")
    ] = False,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Calibrate on this text or .jsonl, not on sampled text."),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="Calibrate on N tokens. More take longer, and do better."),
    ] = None,
    static: Annotated[
        bool, typer.Option("--static", help="Calibrate, and store a scale for each input.")
    ] = False,
    kv_cache: Annotated[
        bool, typer.Option("--kv-cache", help="Calibrate, and store scales for keys and values.")
    ] = False,
    bits: Annotated[
        float | None,
        typer.Option(metavar="B", help="Calibrate the best mix within B bits for each weight."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="BYTES", help="The same, within a size for all files, such as 12GB."),
    ] = None,
    rescale: Annotated[
        bool,
        typer.Option(
            "--rescale", help="Calibrate, and move factors between tensors. Adapters will not fit."
        ),
    ] = False,
    device: Annotated[str | None, typer.Option(help="Where to calibrate, such as cuda.")] = None,
    rehearse: options.Rehearse = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    copy: options.Copy = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Turn a model into an FP8 or FP4 checkpoint. Run it again to resume."""
    settings: dict[str, Any] = {
        "scheme": _schemes(scheme or []),
        "dialect": dialect,
        "skip": skip or (),
        "include": include or (),
        "adapter": adapter,
        "scales": scales,
        "weights_only": weights_only,
        "rehearse": rehearse,
        "revision": revision,
        "subfolder": subfolder,
        "file": file,
        "copy": copy or (),
        "dry_run": dry_run,
        "force": force,
        "overwrite": overwrite,
        "scheduler": scheduler,
    }
    if calibrate or text or static or kv_cache or rescale or {bits, size, tokens} != {None}:
        settings |= {"text": text, "static": static, "kv_cache": kv_cache, "device": device}
        _calibrate(source, out, tokens=tokens, bits=bits, size=size, rescale=rescale, **settings)
    elif device:
        raise ValueError("--device is for --calibrate: plain quantizing needs no GPU")
    else:
        with Progress() as progress:
            summary = checkpoint.quantize(source, out, **settings, progress=progress.report_bytes)
        print_summary(summary, "Quantized", dry_run)


def _schemes(given: list[str]) -> dict[str, str] | None:
    """The values of --scheme, by their patterns."""
    schemes: dict[str, str] = {}
    for each in given:
        pattern, sign, name = each.rpartition("=")
        pattern = pattern if sign else REST
        if schemes.setdefault(pattern, name) != name:
            layers = "the rest of the layers" if pattern == REST else repr(pattern)
            raise ValueError(f"--scheme gives both {schemes[pattern]} and {name} to {layers}")
    return schemes or None


def _calibrate(source: str, out: str | Path, **settings: Any) -> None:
    if lack := models_lack():
        raise OSError(f"--calibrate needs {lack}")
    # torch reads this as it starts. Huge pages spare its large tensors most of their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import fp8kit.torch

    with (
        Progress() as progress,
        contextlib.redirect_stdout(sys.stderr),
    ):  # whatever a library prints
        found = fp8kit.torch.calibrate(source, out, **settings, progress=progress.report_stage)
    print_summary(found, "Quantized", settings["dry_run"])
    if settings["bits"] is not None or settings["size"] is not None:
        print(f"Bits: {found.bits:.3f} for each weight of the linear layers")
    if found.divergence is not None:
        print(
            f"{found.measure} on {found.held_out:,} held-out tokens: {found.divergence:.3g}, "
            f"where plain rounding gives {found.plain_divergence:.3g}"
        )
