"""`fp8kit --version`."""

from typing import Annotated

import typer

from fp8kit._version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8kit {__version__}")
        raise typer.Exit


def version_option(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declares the option that goes before any command."""
