"""`Scheme`: a format, the shape of the blocks that share a scale, and the scale's type."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias, cast, get_args

from fp8kit._spec.cache import cached
from fp8kit._spec.format import Format, FormatLike, byte_format
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._spec.scale_types import SCALE_TYPES, STORED_AS, ScaleFormat, ScaleRule, ScaleType
from fp8kit._spec.spellings import ALIASES, type_name

Preset = Literal["tensor", "channel", "tile", "block", "mxfp8", "nvfp4", "mxfp4"]
Shape: TypeAlias = tuple[int, ...]

# The values of a scheme's fields, in their order.
_PRESETS: dict[str, tuple[str, Shape | None, ScaleFormat, ScaleRule, bool, bool]] = {
    "tensor": ("e4m3fn", None, "float32", "ceil", False, False),
    "channel": ("e4m3fn", (1, -1), "float32", "ceil", False, False),
    "tile": ("e4m3fn", (1, 128), "float32", "ceil", False, False),
    "block": ("e4m3fn", (128, 128), "float32", "ceil", False, False),
    "mxfp8": ("e4m3fn", (1, 32), "e8m0fnu", "ceil", False, False),
    "nvfp4": ("e2m1fn", (1, 16), "e4m3fn", "nearest", True, True),
    "mxfp4": ("e2m1fn", (1, 32), "e8m0fnu", "ceil", False, True),
}
_FLAGS = ("tensor_scale", "packed")  # keys and pickles hold them only if one is set


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Scheme:
    """How an array is scaled into a format: `value = element * scale`, with a scale per block.

    Args:
        format: The elements' format.
        block: The block's size along the last axes. -1 is a whole axis, earlier axes have size 1,
            and `None` is the whole array. Blocks start at index 0, and the last may be partial.
        scale_format: `"float32"`, `"bfloat16"`, `"float16"`, `"e8m0fnu"` or `"e4m3fn"`, or such a
            dtype.
        scale_rule: `"ceil"` takes the smallest scale that clips nothing. `"floor"`, for e8m0fnu, is
            the rule of OCP MX 1.0, and `"nearest"`, for e4m3fn, that of NVFP4: both can clip the
            largest values. `"search"` takes the scale with the least squared error, on a CPU.
        tensor_scale: Whether e4m3fn scales are all multiplied by one float32, as in NVFP4.
        packed: Whether elements of at most four bits lie two to a byte, along the block's axis.

    >>> Scheme("e4m3fn", (1, 32), scale_format="e8m0fnu") == Scheme.of("mxfp8")
    True
    """

    __module__ = "fp8kit"

    format: Format
    block: Shape | None
    scale_format: ScaleFormat
    scale_rule: ScaleRule
    tensor_scale: bool
    packed: bool

    def __init__(
        self,
        format: FormatLike = "e4m3fn",
        block: Sequence[int] | None = None,
        *,
        scale_format: ScaleFormat | FormatLike = "float32",
        scale_rule: ScaleRule = "ceil",
        tensor_scale: bool = False,
        packed: bool = False,
    ) -> None:
        if isinstance(format, str) and format in _PRESETS:
            raise ValueError(f"{format!r} is a preset, not a format: use Scheme.of({format!r})")
        if block is not None:
            if not isinstance(block, Sequence) or isinstance(block, str) or not block:
                raise TypeError(f"block must be None or a tuple such as (1, 32); got {block!r}")
            block = tuple(require_integer("a block size", size) for size in block)
            if any(size < 1 and size != -1 for size in block):
                raise ValueError(f"block sizes must be positive, or -1 for a whole axis: {block}")
        name = type_name(scale_format) or str(scale_format)
        stored = STORED_AS.get(ALIASES.get(name, name))
        require_choice("scale_format", stored.name if stored else name, SCALE_TYPES)
        require_choice("scale_rule", scale_rule, get_args(ScaleRule))
        assert stored is not None
        if scale_rule not in stored.rules:
            others = " or ".join(t.name for t in SCALE_TYPES.values() if scale_rule in t.rules)
            raise ValueError(
                f"scale_rule={scale_rule!r} is for {others} scales; {stored.name} ones round up"
            )
        if tensor_scale and not stored.is_narrow:
            raise ValueError(
                f"tensor_scale=True is for e4m3fn scales: {stored.name} ones need none"
            )
        known = byte_format(format, "a scheme")
        _require_suitable(known, block, scale_rule, tensor_scale, packed)
        values = known, block, stored.name, scale_rule, tensor_scale, packed
        for field, value in zip(
            ("format", "block", "scale_format", "scale_rule", *_FLAGS), values, strict=True
        ):
            object.__setattr__(self, field, value)

    @staticmethod
    def of(name: Preset, *, format: FormatLike | None = None) -> Scheme:
        """A preset: `"tensor"`, `"channel"`, `"tile"`, `"block"` or `"mxfp8"`, in e4m3fn.

        `"nvfp4"` and `"mxfp4"` are in e2m1fn. Each takes another `format` too.

        >>> Scheme.of("tile", format="e5m2")
        Scheme('float8_e5m2', (1, 128))
        """
        spelling = None if isinstance(name, Format) else type_name(name)
        if isinstance(name, Format) or spelling in ALIASES or spelling == "e4m3":
            if spelling != "e4m3":
                byte_format(name, "a scheme")
            spelling = repr(spelling or name)
            raise ValueError(
                f"{spelling} is a format, and a scheme also says which values share a scale: "
                f"use Scheme.of('channel', format={spelling}), or cast() for no scaling"
            )
        require_choice("scheme", name, _PRESETS)
        usual, *rest = _PRESETS[name]
        known = Format.of(usual if format is None else format)
        return shared_scheme((known, known.name, *rest))

    def __repr__(self) -> str:
        arguments = [repr(self.format._canonical_name or self.format), repr(self.block)]
        if self.scale_format != "float32":
            arguments.append(f"scale_format={self.scale_format!r}")
        if self.scale_rule != "ceil":
            arguments.append(f"scale_rule={self.scale_rule!r}")
        arguments += [f"{flag}=True" for flag in _FLAGS if getattr(self, flag)]
        return f"Scheme({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        return self._meaning == other._meaning if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in state.items() if value or name not in _FLAGS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scheme.__init__(self, **state)

    @functools.cached_property
    def _meaning(self) -> tuple[object, ...]:
        """Leading 1s in a block change nothing."""
        block = self.block and tuple(itertools.dropwhile(lambda size: size == 1, self.block))
        return (
            self.format,
            block,
            self.scale_format,
            self.scale_rule,
            self.tensor_scale,
            self.packed,
        )

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._meaning)

    @property
    def _key(self) -> str:
        """The scheme as text, for `scheme_from_key`. Exported programs hold these."""
        flags = f"; {self.tensor_scale}; {self.packed}" if self.tensor_scale or self.packed else ""
        return f"{self.format._key}; {self.block}; {self.scale_format}; {self.scale_rule}{flags}"


def _require_suitable(format: Format, block: Shape | None, rule: str, *flags: object) -> None:
    for name, flag in zip(_FLAGS, flags, strict=True):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False; got {flag!r}")
    is_moderate = format.smallest_subnormal >= 2.0**-60 and format.max <= 2.0**60
    if (rule == "search" or flags[0]) and not is_moderate:
        raise ValueError(f"a search or a tensor scale needs a format within 2^±60; got {format}")
    if rule == "search" and not (format.signed and format.subnormals):
        raise ValueError(
            f"scale_rule='search' needs a format with a sign and subnormals; got {format}"
        )
    if not flags[1]:
        return
    if format.bits > 4:
        raise ValueError(
            f"packed=True needs a format of at most 4 bits; {format} has {format.bits}"
        )
    sizes = [size for size in block or () if size != 1]
    if len(sizes) != 1 or (sizes[0] > 0 and sizes[0] % 2):
        raise ValueError(
            "packed=True needs blocks of an even length along one axis, "
            f"such as (1, 32); got {block}"
        )


SchemeLike: TypeAlias = Scheme | Preset


def scheme_of(scheme: SchemeLike | str) -> Scheme:
    """A scheme as it is, or a preset by its name."""
    return scheme if isinstance(scheme, Scheme) else Scheme.of(cast("Preset", scheme))


def scale_type(scheme: Scheme) -> ScaleType:
    """The record of the type in which a scheme's scales are stored."""
    return SCALE_TYPES[scheme.scale_format]


def is_plain(scheme: Scheme) -> bool:
    """Whether each element has a byte, and each scale is all that a block is multiplied by."""
    return not (scheme.packed or scale_type(scheme).is_narrow)


@cached
def plain_scheme(scheme: Scheme) -> Scheme:
    """The scheme under which the same values are plain. Narrow scales become float32."""
    kind = "float32" if scale_type(scheme).is_narrow else scheme.scale_format
    return Scheme(scheme.format, scheme.block, scale_format=kind)


@cached
def unpacked_scheme(scheme: Scheme) -> Scheme:
    """The same scheme with a byte for each element."""
    return replace(scheme, packed=False)


def tensor_divisor(scheme: Scheme) -> float:
    """What an array's largest magnitude is divided by for its tensor scale.

    A search leaves room above the largest block's scale, since that may be better off larger.
    """
    top = Format.of(scale_type(scheme).element).max
    return scheme.format.max * (
        2.0 ** math.floor(math.log2(top)) if scheme.scale_rule == "search" else top
    )


@cached
def scheme_from_key(key: str) -> Scheme:
    """The inverse of `Scheme._key`."""
    format, block, scale_format, rule, *flags = key.split("; ")
    known, given = Format.of(format), [flag == "True" for flag in flags] or [False, False]
    return shared_scheme((known, known.name, ast.literal_eval(block), scale_format, rule, *given))


@cached
def shared_scheme(values: tuple[Any, ...]) -> Scheme:
    """One instance for each set of fields. A label after the format keeps apart its names."""
    format, _label, block, scale_format, rule, tensor_scale, packed = values
    options = {"tensor_scale": tensor_scale, "packed": packed}
    return Scheme(format, block, scale_format=scale_format, scale_rule=rule, **options)
