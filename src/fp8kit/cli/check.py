"""`fp8kit check`."""

import dataclasses
import json
from collections import Counter
from typing import Annotated

import typer

from fp8kit import checkpoint
from fp8kit.checkpoint._checks.loaders.registry import LoaderName
from fp8kit.checkpoint._results import merged, statement
from fp8kit.cli import options
from fp8kit.cli.text import plain, size, with_flags

_JSON_VERSION = 1


def check(
    path: options.Source,
    loader: Annotated[
        LoaderName | None,
        typer.Option(
            metavar="NAME",
            help=f"Whose limits to apply. {options.one_of(LoaderName)}. "
            "By default, the dialect's usual loaders.",
        ),
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option(metavar="N", help="The number of devices that vLLM is to use.")
    ] = 1,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Try the headers in transformers or diffusers.")
    ] = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    file: options.File = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every finding as JSON.")] = False,
) -> None:
    """Tell whether a checkpoint will load correctly. The exit status is 1 if it will not.

    An unverified checkpoint gives 0.
    """
    report = checkpoint.check(
        path,
        loader=loader,
        tensor_parallel=tensor_parallel,
        rehearse=rehearse,
        revision=revision,
        subfolder=subfolder,
        file=file,
    )
    findings = (dataclasses.replace(f, remedy=with_flags(f.remedy)) for f in report.findings)
    report = dataclasses.replace(report, findings=tuple(findings))
    if as_json:
        content = {"version": _JSON_VERSION, "ok": report.ok, **dataclasses.asdict(report)}
        for finding in content["findings"]:
            del finding["others"]  # a report has a finding for each tensor
        print(json.dumps(content, indent=2))
    else:
        print("\n".join(map(plain, _lines(report))))
    raise typer.Exit(0 if report.ok else 1)


def _lines(report: checkpoint.Report) -> list[str]:
    lines = [f"Dialect: {report.dialect}"]
    lines += [f"Scaled: {count} x {scheme}" for scheme, count in report.schemes.items()]
    if report.sizes:
        parts = ", ".join(f"{size(count)} {element}" for element, count in report.sizes.items())
        lines.append(f"Size: {size(sum(report.sizes.values()))} ({parts})")
    lines += [f"Loader: {name} {version}" for name, version in report.loaders.items()]
    kinds = merged(report.findings)
    for each in kinds:
        lines += [
            "",
            f"{each.severity} ({each.code}): {statement(each)}",
            f"  Remedy: {each.remedy}.",
        ]
    if len(kinds) < len(report.findings):
        lines += ["", "--json lists every tensor."]
    counts = Counter(finding.severity for finding in report.findings)
    lines += ["", *(f"{loader}: {verdict}" for loader, verdict in report.verdicts.items())]
    return [
        *lines,
        f"{_conclusion(report)} (faults: {counts['fault']}, warnings: {counts['warning']})",
    ]


def _conclusion(report: checkpoint.Report) -> str:
    verdicts = set(report.verdicts.values())
    if not report.ok:
        return "It will not load correctly"
    if verdicts <= {"loads"}:
        return "No fault found"
    if loading := [loader for loader, verdict in report.verdicts.items() if verdict == "loads"]:
        return f"It loads in {' and '.join(loading)}"
    return "Unverified: it is not known whether it loads"
