"""The `fp8kit` command. Each module is one subcommand: parse, call, print."""

import sys

import typer

from fp8kit.cli.formats import list_formats
from fp8kit.cli.show import show

_app = typer.Typer(
    help="Exact, fast 8-bit floats.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_app.command("formats")(list_formats)
# Otherwise a negative value would be taken for an option.
_app.command(context_settings={"ignore_unknown_options": True})(show)


def main() -> None:
    """Run the command line. Bad input ends it with one line that names the cause."""
    try:
        _app(prog_name="fp8kit")
    except (OSError, ValueError) as error:
        sys.exit(f"fp8kit: error: {error}")
