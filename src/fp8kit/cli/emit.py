"""`fp8kit emit`."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

import typer

from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import Element, float_of
from fp8kit._spec.format import byte_format
from fp8kit._spec.scale_types import ScaleRule
from fp8kit._spec.scheme import Preset, Scheme
from fp8kit.cli.examples import Command, Group
from fp8kit.cli.options import one_of
from fp8kit.compilers import spirv
from fp8kit.compilers._scheme_vectors import scheme_vectors
from fp8kit.compilers._vectors import vectors, widening_vectors

emit = typer.Typer(
    cls=Group,
    help="Write a conversion for a compiler, a device or a test bench.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(metavar="FORMAT", help="Such as e4m3fn.")]
NameOrScheme = Annotated[
    str, typer.Argument(metavar="FORMAT|SCHEME", help="Such as e4m3fn, or a scheme such as nvfp4.")
]
Elements = Annotated[
    str | None,
    typer.Option("--format", metavar="FORMAT", help="Of a scheme's elements, if not its own."),
]
Rule = Annotated[
    ScaleRule | None,
    typer.Option(metavar="RULE", help=f"{one_of(ScaleRule)}. By default, the scheme's own."),
]
RoundingMode = Annotated[Rounding, typer.Option(metavar="MODE", help=f"{one_of(Rounding)}.")]
OverflowMode = Annotated[Overflow, typer.Option(metavar="MODE", help=f"{one_of(Overflow)}.")]
FormatOverflow = Annotated[
    Overflow | None,
    typer.Option(
        metavar="MODE",
        help=f"{one_of(Overflow)}. By default, nonfinite. A scheme always saturates.",
    ),
]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="TYPE", help="The float type to narrow. By default, float32."),
]
To = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Widen or dequantize to this float type instead.")
]
Form = Annotated[
    Literal["portable", "native"],
    typer.Option(
        "--form",
        metavar="FORM",
        help="portable uses only integers, and native uses SPV_EXT_float8.",
    ),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, standard output.")
]


@emit.command(cls=Command)
def stablehlo(
    name: NameOrScheme,
    elements: Elements = None,
    source: From = None,
    to: To = None,
    rounding: RoundingMode = "nearest_even",
    overflow: FormatOverflow = None,
    scale_rule: Rule = None,
    shape: Annotated[
        str, typer.Option(metavar="SIZES", help="The tensor's, such as 8x128.")
    ] = "1024",
    output: Output = None,
) -> None:
    """A StableHLO module. Under stochastic rounding, its second argument is the seed.

    It needs the extra `jax`.
    """
    scheme = _scheme(name, elements, scale_rule, overflow)
    if scale_rule == "search":
        raise ValueError("--scale-rule search has no form in StableHLO, only in `emit vectors`")
    overflow = "nonfinite" if scheme or not overflow else overflow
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


@emit.command("spirv", cls=Command)
def binary(
    format: Name,
    source: From = None,
    to: To = None,
    rounding: RoundingMode = "nearest_even",
    overflow: OverflowMode = "nonfinite",
    form: Form = "portable",
    output: Output = None,
) -> None:
    """A Vulkan compute shader, compiled by glslang."""
    types = _types(format, source, to, rounding, overflow)
    if output is None and sys.stdout.isatty():
        raise ValueError("SPIR-V is binary: name a file with -o")
    _write(spirv.binary(*types, rounding=rounding, overflow=overflow, form=form), output)


@emit.command(cls=Command)
def glsl(
    format: Name,
    source: From = None,
    to: To = None,
    rounding: RoundingMode = "nearest_even",
    overflow: OverflowMode = "nonfinite",
    form: Form = "portable",
    output: Output = None,
) -> None:
    """The GLSL source of a Vulkan compute shader."""
    types = _types(format, source, to, rounding, overflow)
    _write(spirv.glsl(*types, rounding=rounding, overflow=overflow, form=form).encode(), output)


@emit.command("vectors", cls=Command)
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
    rounding: RoundingMode = "nearest_even",
    overflow: FormatOverflow = None,
    scale_rule: Rule = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Of the random column. By default, 0.")
    ] = None,
    output: Output = None,
) -> None:
    """Hard inputs with their expected codes and scales, as CSV."""
    scheme, overflow = _scheme(name, elements, scale_rule, overflow), overflow or "nonfinite"
    if scheme:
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


def _scheme(
    name: str, elements: str | None, rule: ScaleRule | None, overflow: Overflow | None
) -> Scheme | None:
    """The scheme that a command names, or None if it names a format."""
    if name not in get_args(Preset):
        if elements is not None:
            raise ValueError(f"--format is for the elements of a scheme, and {name!r} is none")
        if rule is not None:
            raise ValueError(f"--scale-rule is for a scheme, and {name!r} is none")
        if name.startswith(("mx", "nv")):
            raise ValueError(
                f"the schemes are {', '.join(get_args(Preset))}, and not {name!r}. Name other "
                "elements as in `mxfp8 --format e2m3fn`"
            )
        return None
    if overflow not in (None, "saturate"):
        raise ValueError("a scheme's elements always saturate, so it takes no other --overflow")
    preset = Scheme.of(cast("Preset", name))
    format = byte_format(elements or preset.format, "a scheme")
    packed = preset.packed and format.bits <= 4
    return replace(preset, format=format, packed=packed, scale_rule=rule or preset.scale_rule)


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
