"""`fp8kit evaluate`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fp8kit._spec.extras import models_lack
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._planning import Location
from fp8kit.cli import options
from fp8kit.cli.progress import Progress
from fp8kit.cli.table import print_table
from fp8kit.cli.text import plain, size

if TYPE_CHECKING:
    from fp8kit.torch import Evaluation, SchemeCost, TensorCost

_JSON_VERSION = 1
_LAYERS_SHOWN = 10


def evaluate(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hub.")],
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="UTF-8 text or .jsonl. By default, the model samples some."
        ),
    ] = None,
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"{options.one_of(SchemeName)}. Repeatable. By default, the four of FP8.",
        ),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Of the elements. Repeatable. By default, each scheme's own."
        ),
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave activations unquantized.")
    ] = False,
    against: Annotated[
        str | None, typer.Option(metavar="PATH", help="Measure this FP8 or FP4 checkpoint instead.")
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Find layers to keep, to meet this KL.")
    ] = None,
    mixes: Annotated[
        bool | None,
        typer.Option(help="Also measure mixes of FP4 and FP8. By default, only for --report."),
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", help="How many to measure. 0 is the whole file.")
    ] = 3072,
    window: Annotated[int, typer.Option(metavar="N", help="The most tokens in one context.")] = 512,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML page with charts.")
    ] = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Measure what FP8 or FP4 costs a model of text.

    It needs the extra `models`. The exit status is 1 if --max-kl is not met.
    """
    if lack := models_lack(*["matplotlib"] * bool(report)):
        raise OSError(f"evaluate needs {lack}")
    report = report and report.expanduser()
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise OSError(f"--report must name a file in a folder that exists; got {report}")
    if report and report.exists():
        places = [
            Location(model, revision, subfolder, file),
            *[Location(against or "")] * bool(against),
        ]
        _require_no_input(report, text, places)
    import fp8kit.torch

    schemes: Any = scheme or ()
    with (
        Progress() as progress,
        contextlib.redirect_stdout(sys.stderr),
    ):  # whatever a library prints
        found = fp8kit.torch.evaluate(
            model,
            text=text,
            schemes=schemes,
            formats=format or (),
            weights_only=weights_only,
            against=against,
            max_kl=max_kl,
            mixes=bool(report) if mixes is None else mixes,
            tokens=tokens or None,
            window=window,
            revision=revision,
            subfolder=subfolder,
            file=file,
            progress=progress.report_stage,
        )
    try:
        (_print_json if as_json else _print)(found)
    finally:  # the reader of standard output may be gone
        if report:
            from fp8kit.torch._evaluation.report import page

            report.write_text(page(found), "utf-8")
    raise typer.Exit(max_kl is not None and found.command is None)


def _require_no_input(report: Path, text: Path | None, models: list[Location]) -> None:
    """Refuse a report that would replace the text, or any file of a model but an earlier report."""
    inputs = [text.expanduser()] if text else []
    for path, _ in map(Location.resolve, models):
        folder = path if path.is_dir() else path.parent
        inputs += [each for each in folder.rglob("*") if each.suffix != ".html"]
    if any(each.exists() and each.samefile(report) for each in inputs):
        raise OSError(f"--report would write over {report}, which is an input")


def _print_json(found: Evaluation) -> None:
    content = json.dumps({"version": _JSON_VERSION, **dataclasses.asdict(found)})
    print(json.dumps(json.loads(content, parse_constant=lambda _: None), indent=2))  # no NaN


def _print(found: Evaluation) -> None:
    source = found.text or "text that the model sampled from a fixed seed"
    extent = f"The first {found.tokens:,}" if found.truncated else f"{found.tokens:,}"
    print(plain(f"{extent} tokens of {source}, in windows of {found.window}."), end="\n\n")
    rows: list[tuple[str, ...]] = [
        ("Scheme", found.measure, "Perplexity", "Top-1", "Size", "Ties with"),
        ("original", "", _figure(found.perplexity, ".3f"), "", size(found.size), ""),
        *([_scheme_row("bfloat16", found.floor)] if found.floor else []),
        *(_scheme_row(name, cost) for name, cost in found.schemes.items()),
    ]
    if found.with_skip:
        rows.append(_scheme_row(f"{found.scheme}, {len(found.skip)} kept", found.with_skip))
    rows += [_scheme_row(f"mix, {name}", cost) for name, cost in found.mixes.items()]
    print_table(list(zip(*(c for c in zip(*rows, strict=True) if any(c[1:])), strict=True)))
    for name, cost in found.schemes.items():
        if cost.obstacle:
            print(plain(f"{name} would not load: {cost.obstacle}."))

    if found.layers:
        _print_layers(found)
    print(f"\n{plain(found.advice)}\n{plain(found.meaning)}")
    if found.command:
        print(f"\n{plain(found.command)}")


def _print_layers(found: Evaluation) -> None:
    print(f"\nThe worst of {len(found.layers)} layers under {found.scheme}:\n")
    table: list[tuple[str, ...]] = [("Layer", "Part", "Damage", "Max/RMS", "Clipped", "Flushed")]
    for name, layer in list(found.layers.items())[:_LAYERS_SHOWN]:
        table.append((plain(name), "weights", *_cells(layer.weights)))
        if layer.activations:
            table.append(("", "activations", *_cells(layer.activations)))
    print_table(table)


def _scheme_row(name: str, cost: SchemeCost) -> tuple[str, ...]:
    figures = (
        f"{cost.kl:.3g} +- {cost.kl_error:.2g}",
        _figure(cost.perplexity, ".3f"),
        _figure(cost.top1_agreement, ".1%"),
    )
    return name, *figures, size(cost.size), ", ".join(cost.ties)


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _cells(cost: TensorCost) -> tuple[str, ...]:
    return (
        f"{cost.share:.1%}",
        f"{cost.max_over_rms:.0f}",
        f"{cost.clipped:.2%}",
        f"{cost.flushed:.2%}",
    )
