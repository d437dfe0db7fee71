"""`fp8kit emit`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

import typer

from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import Element, float_of
from fp8kit._spec.format import byte_format
from fp8kit._spec.scheme import Preset, Scheme
from fp8kit.compilers import spirv
from fp8kit.compilers._scheme_vectors import scheme_vectors
from fp8kit.compilers._vectors import vectors, widening_vectors

emit = typer.Typer(
    help="Write a conversion for a compiler, a device or a test bench.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="FORMAT", help="Such as e4m3fn.")]
NameOrScheme = Annotated[
    str, typer.Argument(metavar="FORMAT|SCHEME", help="Such as e4m3fn, or a scheme such as nvfp4.")
]
Elements = Annotated[
    str | None,
    typer.Option("--format", metavar="FORMAT", help="Of a scheme's elements, if not its own."),
]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="TYPE", help="The float type to narrow. By default, float32."),
]
To = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Widen or dequantize to this float type instead.")
]
Form = Annotated[
    Literal["portable", "native"], typer.Option(help="Integers only, or SPV_EXT_float8.")
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A file. By default, standard output.")
]


@emit.command()
def stablehlo(
    name: NameOrScheme,
    elements: Elements = None,
    source: From = None,
    to: To = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    shape: Annotated[str, typer.Option(help="The tensor's, such as 8x128.")] = "1024",
    output: Output = None,
) -> None:
    """A StableHLO module. Under stochastic rounding, its second argument is the seed."""
    scheme = _scheme(name, elements, overflow)
    given, made = _types(scheme.format.name if scheme else name, source, to, rounding, overflow)
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10})*", shape):
        raise ValueError(f"--shape takes sizes such as 8x128; got {shape!r}")
    from fp8kit.compilers._stablehlo import dequantizing_module, module, quantizing_module

    sizes = tuple(map(int, shape.split("x")))
    if scheme is None:
        text = module(given, made, rounding, overflow, sizes)
    elif to is None:
        text = quantizing_module(str(given), scheme, rounding, sizes)
    else:
        text = dequantizing_module(scheme, str(made), sizes)
    _write(text.encode(), output)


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
    name: NameOrScheme,
    elements: Elements = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="TYPE",
            help="A float type or, for a format, another one. By default, float32.",
        ),
    ] = None,
    to: To = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: Annotated[int | None, typer.Option(help="Of the random column. By default, 0.")] = None,
    output: Output = None,
) -> None:
    """Hard inputs with their expected codes and scales, as CSV."""
    if scheme := _scheme(name, elements, overflow):
        types = float_of("--from", source or "float32"), float_of("--to", to or "float32")
        text = scheme_vectors(scheme, *types, rounding, seed)
    elif to is None:
        text = vectors(byte_format(name, "emit"), source or "float32", rounding, overflow, seed)
    elif seed is not None:
        raise ValueError("--to widens, so it takes no --seed")
    else:
        text = widening_vectors(
            byte_format(name, "emit"), str(_types(name, source, to, rounding, overflow)[1])
        )
    _write(text.encode(), output)


def _scheme(name: str, elements: str | None, overflow: Overflow) -> Scheme | None:
    """The scheme that a command names, or None if it names a format."""
    if name not in get_args(Preset):
        if elements is not None:
            raise ValueError(f"--format is for the elements of a scheme, and {name!r} is none")
        return None
    if overflow != "nonfinite":
        raise ValueError("a scheme's elements always saturate, so it takes no --overflow")
    return Scheme.of(cast("Preset", name), format=elements)


def _types(
    format: str, source: str | None, to: str | None, rounding: str, overflow: str
) -> tuple[Element, Element]:
    if format in get_args(Preset):
        raise ValueError(f"{format!r} is a scheme, which only `stablehlo` and `vectors` take")
    known = byte_format(format, "emit")
    if to is None:
        return float_of("--from", source or "float32"), known
    if (source, rounding, overflow) != (None, "nearest_even", "nonfinite"):
        raise ValueError("--to widens, so it takes no --from, --rounding or --overflow")
    return known, float_of("--to", to)


def _write(content: bytes, output: Path | None) -> None:
    (output.write_bytes if output else sys.stdout.buffer.write)(content)
