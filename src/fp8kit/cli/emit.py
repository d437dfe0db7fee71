"""`fp8kit emit`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import Element, float_of
from fp8kit._spec.format import byte_format
from fp8kit.compilers import spirv
from fp8kit.compilers._vectors import vectors

emit = typer.Typer(
    help="Write a conversion for a compiler, a device or a test bench.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="FORMAT", help="Such as e4m3fn.")]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="TYPE", help="The float type to narrow. By default, float32."),
]
To = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Widen the format to this float type instead.")
]
Form = Annotated[
    Literal["portable", "native"], typer.Option(help="Integers only, or SPV_EXT_float8.")
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A file. By default, standard output.")
]


@emit.command()
def stablehlo(
    format: Name,
    source: From = None,
    to: To = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    shape: Annotated[str, typer.Option(help="The tensor's, such as 8x128.")] = "1024",
    output: Output = None,
) -> None:
    """A StableHLO module. Under stochastic rounding, its second argument is the seed."""
    types = _types(format, source, to, rounding, overflow)
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10})*", shape):
        raise ValueError(f"--shape takes sizes such as 8x128; got {shape!r}")
    from fp8kit.compilers._stablehlo import module

    _write(module(*types, rounding, overflow, tuple(map(int, shape.split("x")))).encode(), output)


@emit.command("spirv")
def binary(
    format: Name,
    source: From = None,
    to: To = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    form: Form = "portable",
    output: Output = None,
) -> None:
    """A Vulkan compute shader, compiled by glslang."""
    types = _types(format, source, to, rounding, overflow)
    if output is None and sys.stdout.isatty():
        raise ValueError("SPIR-V is binary: name a file with -o")
    _write(spirv.binary(*types, rounding=rounding, overflow=overflow, form=form), output)


@emit.command()
def glsl(
    format: Name,
    source: From = None,
    to: To = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    form: Form = "portable",
    output: Output = None,
) -> None:
    """The source of that shader."""
    types = _types(format, source, to, rounding, overflow)
    _write(spirv.glsl(*types, rounding=rounding, overflow=overflow, form=form).encode(), output)


@emit.command("vectors")
def bench_vectors(
    format: Name,
    source: From = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: Annotated[int | None, typer.Option(help="Of the random column. By default, 0.")] = None,
    output: Output = None,
) -> None:
    """Hard inputs with their expected codes, as CSV."""
    wide, narrow = _types(format, source, None, rounding, overflow)
    _write(vectors(narrow, str(wide), rounding, overflow, seed).encode(), output)


def _types(
    format: str, source: str | None, to: str | None, rounding: str, overflow: str
) -> tuple[Element, Element]:
    known = byte_format(format, "emit")
    if to is None:
        return float_of("--from", source or "float32"), known
    if (source, rounding, overflow) != (None, "nearest_even", "nonfinite"):
        raise ValueError("--to widens, so it takes no --from, --rounding or --overflow")
    return known, float_of("--to", to)


def _write(content: bytes, output: Path | None) -> None:
    (output.write_bytes if output else sys.stdout.buffer.write)(content)
