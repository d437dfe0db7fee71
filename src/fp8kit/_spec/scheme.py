"""`Scheme`: a format, the shape of the blocks that share a scale, and the scale's type."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, cast, get_args

from fp8kit._spec.cache import cached
from fp8kit._spec.format import Format, FormatLike
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._spec.scale_types import SCALE_TYPES, STORED_AS, ScaleFormat, ScaleRule, ScaleType
from fp8kit._spec.spellings import ALIASES, type_name

Preset = Literal["tensor", "channel", "tile", "block", "mxfp8"]
Shape: TypeAlias = tuple[int, ...]

_PRESETS: dict[str, tuple[Shape | None, ScaleFormat]] = {
    "tensor": (None, "float32"),
    "channel": ((1, -1), "float32"),
    "tile": ((1, 128), "float32"),
    "block": ((128, 128), "float32"),
    "mxfp8": ((1, 32), "e8m0fnu"),
}


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Scheme:
    """How an array is scaled into a format: `value = element * scale`, with a scale per block.

    Args:
        format: The elements' format.
        block: The block's size along the last axes. -1 is a whole axis, earlier axes have size 1,
            and `None` is the whole array. Blocks start at index 0, and the last may be partial.
        scale_format: `"float32"`, `"bfloat16"`, `"float16"` or `"e8m0fnu"`, or such a dtype.
        scale_rule: For e8m0fnu scales. `"ceil"` takes the smallest power of two that clips nothing;
            `"floor"` is the rule of OCP MX 1.0, which can clip the largest values.

    >>> Scheme("e4m3fn", (1, 32), scale_format="e8m0fnu") == Scheme.of("mxfp8")
    True
    """

    __module__ = "fp8kit"

    format: Format
    block: Shape | None
    scale_format: ScaleFormat
    scale_rule: ScaleRule

    def __init__(
        self,
        format: FormatLike = "e4m3fn",
        block: Sequence[int] | None = None,
        *,
        scale_format: ScaleFormat | FormatLike = "float32",
        scale_rule: ScaleRule = "ceil",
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
        values = Format.of(format), block, stored.name, scale_rule
        for field, value in zip(
            ("format", "block", "scale_format", "scale_rule"), values, strict=True
        ):
            object.__setattr__(self, field, value)

    @staticmethod
    def of(name: Preset, *, format: FormatLike = "e4m3fn") -> Scheme:
        """A preset: `"tensor"`, `"channel"`, `"tile"`, `"block"` or `"mxfp8"`.

        >>> Scheme.of("tile", format="e5m2")
        Scheme('float8_e5m2', (1, 128))
        """
        spelling = None if isinstance(name, Format) else type_name(name)
        if isinstance(name, Format) or spelling in ALIASES or spelling == "e4m3":
            spelling = repr(spelling or name)
            raise ValueError(
                f"{spelling} is a format, and a scheme also says which values share a scale: "
                f"use Scheme.of('channel', format={spelling}), or cast() for no scaling"
            )
        require_choice("scheme", name, _PRESETS)
        known = Format.of(format)
        block, scale_format = _PRESETS[name]
        return shared_scheme((known, known.name, block, scale_format, "ceil"))

    def __repr__(self) -> str:
        arguments = [repr(self.format._canonical_name or self.format), repr(self.block)]
        if self.scale_format != "float32":
            arguments.append(f"scale_format={self.scale_format!r}")
        if self.scale_rule != "ceil":
            arguments.append(f"scale_rule={self.scale_rule!r}")
        return f"Scheme({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        return self._meaning == other._meaning if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scheme.__init__(self, **state)

    @functools.cached_property
    def _meaning(self) -> tuple[object, ...]:
        """Leading 1s in a block change nothing."""
        block = self.block and tuple(itertools.dropwhile(lambda size: size == 1, self.block))
        return self.format, block, self.scale_format, self.scale_rule

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._meaning)

    @property
    def _key(self) -> str:
        """The scheme as text, for `scheme_from_key`. Exported programs hold these."""
        return f"{self.format._key}; {self.block}; {self.scale_format}; {self.scale_rule}"


SchemeLike: TypeAlias = Scheme | Preset


def scheme_of(scheme: SchemeLike | str) -> Scheme:
    """A scheme as it is, or a preset by its name."""
    return scheme if isinstance(scheme, Scheme) else Scheme.of(cast("Preset", scheme))


def scale_type(scheme: Scheme) -> ScaleType:
    """The record of the type in which a scheme's scales are stored."""
    return SCALE_TYPES[scheme.scale_format]


@cached
def scheme_from_key(key: str) -> Scheme:
    """The inverse of `Scheme._key`."""
    format, block, scale_format, rule = key.split("; ")
    known = Format.of(format)
    return shared_scheme((known, known.name, ast.literal_eval(block), scale_format, rule))


@cached
def shared_scheme(values: tuple[Format, str, Shape | None, str, Any]) -> Scheme:
    """One instance for each set of fields. The label keeps apart formats that differ in name."""
    format, _label, block, scale_format, rule = values
    return Scheme(format, block, scale_format=scale_format, scale_rule=rule)
