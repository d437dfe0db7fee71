"""`fp8kit quantize`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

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

_FORMAT = "Format of the result"
_LAYERS = "Which layers"
_CALIBRATION = "Calibration (needs the extra `models`)"


def quantize(
    source: options.Source,
    out: options.Out,
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"{options.one_of(SchemeName)}. By default channel; block for the fp8 dialect; "
            "tensor for comfyui, or for fp8 with --static. For a mix, repeat it as PATTERN=NAME: "
            "the first match wins, and a bare NAME is for the rest.",
            rich_help_panel=_FORMAT,
        ),
    ] = None,
    dialect: Annotated[
        Dialect | None,
        typer.Option(
            metavar="NAME",
            help=f"{options.one_of(Dialect)}. By default comfyui for a file, torchao for a model "
            "of diffusers, and otherwise compressed-tensors. A quantized source may keep its own. "
            "A default dialect or scheme that would not load gives way to one that does.",
            rich_help_panel=_FORMAT,
        ),
    ] = None,
    scales: Annotated[
        Scales | None,
        typer.Option(
            metavar="HOW",
            help="max takes each from its block's largest value, and search looks for the least "
            "error. By default, search for FP4 or when calibrating.",
            rich_help_panel=_FORMAT,
        ),
    ] = None,
    weights_only: Annotated[
        bool,
        typer.Option(
            "--weights-only",
            help="Tell loaders not to quantize activations.",
            rich_help_panel=_FORMAT,
        ),
    ] = False,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leave these modules, or parts of a pipeline, unquantized: a glob, or re:REGEX. "
            "Repeatable.",
            rich_help_panel=_LAYERS,
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Quantize these, though left out by default. Repeatable.",
            rich_help_panel=_LAYERS,
        ),
    ] = None,
    calibrate: Annotated[
        bool,
        typer.Option(
            "--calibrate",
            help="Run the model, to round with less error. All below but --device imply it.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = False,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="UTF-8 text or .jsonl. By default, the model samples some.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many to use. More take longer, and do better.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    static: Annotated[
        bool,
        typer.Option(
            "--static",
            help="Store a scale for each layer's input. NVFP4 quantizes inputs only with these.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = False,
    kv_cache: Annotated[
        bool,
        typer.Option(
            "--kv-cache",
            help="Store scales for attention's keys and values.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = False,
    bits: Annotated[
        float | None,
        typer.Option(
            metavar="B",
            help="Find the best mix of FP4, FP8 and unquantized layers within B bits a weight.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            help="The same, within a size for all files, such as 12GB.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    rescale: Annotated[
        bool,
        typer.Option(
            "--rescale",
            help="Move factors between tensors, to round better. Adapters will no longer fit.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Where to run the model, such as cuda.",
            rich_help_panel=_CALIBRATION,
        ),
    ] = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    adapter: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Merge this LoRA adapter into the weights.",
            rich_help_panel=options.READING,
        ),
    ] = None,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse",
            help="First try the headers in transformers or diffusers.",
            rich_help_panel=options.WRITING,
        ),
    ] = False,
    copy: options.Copy = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Turn a model into an FP8 or FP4 checkpoint. Run it again to resume.

    The source may be quantized already, or be a whole pipeline of diffusers.
    """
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
