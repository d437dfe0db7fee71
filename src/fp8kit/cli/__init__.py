"""The `fp8kit` command. Each subcommand is one module: parse, call, print.

The command line is public, and the modules of this package are not.
"""

import io
import sys

import typer

from fp8kit.cli.check import check
from fp8kit.cli.convert import convert
from fp8kit.cli.dequantize import dequantize
from fp8kit.cli.emit import emit
from fp8kit.cli.evaluate import evaluate
from fp8kit.cli.examples import Command
from fp8kit.cli.formats import list_formats
from fp8kit.cli.progress import mute_stderr
from fp8kit.cli.quantize import quantize
from fp8kit.cli.show import show
from fp8kit.cli.text import plain, with_flags
from fp8kit.cli.version import version_option

_app = typer.Typer(
    help="Exact, fast 8-bit floats, and FP8 and FP4 checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_app.callback()(version_option)
_app.command("formats", cls=Command)(list_formats)
# Otherwise a negative value would be taken for an option.
_app.command(cls=Command, context_settings={"ignore_unknown_options": True})(show)
for _command in (quantize, dequantize, convert, check, evaluate):
    _app.command(cls=Command)(_command)
_app.add_typer(emit, name="emit")


def main() -> None:
    """Run the command line. Bad input ends it with a message that names the cause."""
    if sys.stderr is None:  # it was closed
        mute_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Patterns are for tensors and for the source's files, not for those in the current folder.
        _app(prog_name="fp8kit", windows_expand_args=False)
    except MemoryError:
        sys.exit("fp8kit: error: out of memory")
    except (OSError, ValueError) as error:
        sys.exit("\n  ".join(map(plain, with_flags(f"fp8kit: error: {error}").split("\n  "))))
