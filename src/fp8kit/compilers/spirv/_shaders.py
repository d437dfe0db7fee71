"""`glsl` and `binary`: one conversion as a shader."""

from importlib import resources
from typing import Literal, get_args

from fp8kit._spec.cast import Cast, Overflow, Rounding, make_cast
from fp8kit._spec.elements import WIDE, Element, FloatLike, element_of
from fp8kit._spec.format import Format, FormatLike, byte_format
from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name
from fp8kit.compilers.spirv._glslang import compile_glsl
from fp8kit.compilers.spirv._macros import NATIVE_FORMATS, SHADER_FLOATS, macros

Form = Literal["portable", "native"]


def glsl(
    source: FormatLike | FloatLike,
    target: FormatLike | FloatLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    form: Form = "portable",
) -> str:
    """The GLSL of a compute shader that converts a buffer. Its interface is in `docs/spirv.md`.

    In the portable form, special values are as in `fp8kit.cast`, except that a shader cannot
    raise: NaN gives code 0 in a format without NaN, and a code with more bits than its format
    gives NaN.

    Args:
        source: A format, or `"float16"`, `"bfloat16"` or `"float32"`, by name or dtype.
        target: One of those float types if the source is a format, and otherwise a format.
        rounding: As in `fp8kit.cast`. The seed and the offset are given when the shader runs.
        overflow: As in `fp8kit.cast`. Widening takes neither option.
        form: `"portable"` uses 32-bit integers only. `"native"` uses `SPV_EXT_float8`, so it takes
            e4m3fn and e5m2, to nearest even or stochastically, and no `"propagate"`. Vulkan lets
            the driver choose NaN's bits there, and how `"nearest_even"` rounds.

    >>> glsl("bfloat16", "e5m2", rounding="stochastic").splitlines()[:2]
    ['#version 450', "// fp8kit: 'bfloat16' to 'float8_e5m2', stochastic, nonfinite, portable"]
    """
    require_choice("form", form, get_args(Form))
    source, target = _element(source), _element(target)
    cast = make_cast(_format_of(source, target), rounding, overflow)
    if isinstance(source, Format) and (rounding, overflow) != ("nearest_even", "nonfinite"):
        raise ValueError(f"widening to {target} takes no rounding or overflow")
    if form == "native":
        _require_native(cast)
    defined = macros(source, target, cast, native=form == "native")
    return "\n".join(
        [
            "#version 450",
            f"// fp8kit: {str(source)!a} to {str(target)!a}, {rounding}, {overflow}, {form}",
            *(f"#define {name} {value}" for name, value in defined.items()),
            "",
            resources.files(__package__).joinpath("convert.comp").read_text("ascii"),
        ]
    )


def binary(
    source: FormatLike | FloatLike,
    target: FormatLike | FloatLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    form: Form = "portable",
) -> bytes:
    """The shader of `glsl` as a SPIR-V module, with the same arguments and special values.

    It runs `glslang`, and raises `OSError` if that is absent, or too old for the native form.

    >>> binary("float32", "e4m3fn", overflow="saturate")[:4].hex()
    '03022307'
    """
    return compile_glsl(glsl(source, target, rounding=rounding, overflow=overflow, form=form))


def _element(given: FormatLike | FloatLike) -> Element:
    is_float = (given._key if isinstance(given, Format) else type_name(given)) in WIDE
    return element_of(given) if is_float else byte_format(given, "a shader")


def _format_of(source: Element, target: Element) -> Format:
    for format, other in ((source, target), (target, source)):
        if isinstance(format, Format) and other in SHADER_FLOATS:
            return format
    raise ValueError(
        f"a shader converts between a format of at most 8 bits and one of "
        f"{', '.join(SHADER_FLOATS)}; got {source} to {target}"
    )


def _require_native(cast: Cast) -> None:
    for name, value, offered in (
        ("format", cast.format._canonical_name or cast.format.name, NATIVE_FORMATS),
        ("rounding", cast.rounding, ("nearest_even", "stochastic")),
        ("overflow", cast.overflow, ("nonfinite", "saturate")),
    ):
        if value not in offered:
            raise ValueError(
                f"SPV_EXT_float8 lacks the {name} {value!r}: choose {' or '.join(offered)}, "
                "or the portable form"
            )
