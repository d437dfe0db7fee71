"""How products are summed: by an `Accumulator`, or by a chip, which is a line of `TENSOR_CORES`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from fp8kit._spec.cast import DETERMINISTIC, Rounding
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format, FormatLike
from fp8kit._spec.options import require_choice, require_integer


@dataclass(frozen=True, init=False, repr=False)
class Accumulator:
    """The precision of a product's sums, for `matmul` and `fp8kit.testing.audit_matmul`.

    Products are exact, and are taken in order along K. Each group of them is added to the running
    sum exactly, and the result is rounded once. It overflows as `cast` does by default.

    Args:
        format: What the running sum is held in: any format that has a sign.
        rounding: As in `cast`, except that it cannot be `"stochastic"`.
        group: How many products are added between two roundings. 1 is a chain of fused
            multiply-adds, and K or more rounds the exact product once.

    >>> import numpy as np
    >>> from fp8kit import matmul
    >>> ones = np.ones(4096, np.float32)
    >>> [float(matmul(ones, ones, accumulator=Accumulator("float16", group=n))) for n in (1, 4)]
    [2048.0, 4096.0]
    """

    __module__ = "fp8kit"

    format: Format
    rounding: Rounding
    group: int

    if TYPE_CHECKING:  # hidden at run time, so that the dataclass does not make it a field
        _key: str  # the fields as text, for `accumulator_from_key`. Exported programs hold these.

    def __init__(
        self, format: FormatLike, *, rounding: Rounding = "nearest_even", group: int = 1
    ) -> None:
        if not (known := Format.of(format)).signed:
            raise ValueError(f"an accumulator needs a format with a sign; got {known}")
        require_choice("rounding", rounding, DETERMINISTIC)
        if (group := require_integer("group", group)) < 1:
            raise ValueError(f"group must be at least 1; got {group}")
        object.__setattr__(self, "format", known)
        object.__setattr__(self, "rounding", rounding)
        object.__setattr__(self, "group", group)
        object.__setattr__(self, "_key", f"{known._key}; {rounding}; {group}")

    def __repr__(self) -> str:
        arguments = [repr(self.format.name if self.format._has_short_name else self.format)]
        if self.rounding != "nearest_even":
            arguments.append(f"rounding={self.rounding!r}")
        if self.group != 1:
            arguments.append(f"group={self.group}")
        return f"Accumulator({', '.join(arguments)})"


AccumulatorName = Literal["float32", "native", "hopper", "ada"]
AccumulatorLike: TypeAlias = Accumulator | AccumulatorName


def require_accumulator(accumulator: object) -> None:
    """Raise unless this is an `Accumulator`, or the name of another way to sum."""
    names = "float32", "native", *TENSOR_CORES
    if not isinstance(accumulator, Accumulator) and not (
        isinstance(accumulator, str) and accumulator in names
    ):
        raise ValueError(
            f"accumulator must be one of {', '.join(map(repr, names))}, or an Accumulator such as "
            f"Accumulator('float16'); got {accumulator!r}"
        )


def accumulator_from_key(key: str) -> Accumulator | str:
    """The inverse of `Accumulator._key`. A name stands for itself."""
    if ";" not in key:
        return key
    format, rounding, group = key.split("; ")
    return Accumulator(format, rounding=rounding, group=int(group))  # type: ignore[arg-type]


@dataclass(frozen=True, repr=False)
class TensorCore:
    """It adds `group` products at a time to a sum, keeping `kept_bits` bits of fraction."""

    name: str
    group: int
    kept_bits: int
    formats: tuple[str, ...] = ("e4m3fn", "e5m2")

    def __repr__(self) -> str:
        return repr(self.name)  # as the option is written

    def require_operand(self, option: str, element: Element) -> None:
        """Raise unless the hardware multiplies this type."""
        if element not in [Format.of(name) for name in self.formats]:
            raise TypeError(
                f"accumulator={self!r} multiplies only {' and '.join(self.formats)}, and "
                f"{option} holds {element}: quantize it to one, or use accumulator='float32'"
            )


TENSOR_CORES = {
    core.name: core
    for core in (
        TensorCore("hopper", group=32, kept_bits=13),
        TensorCore("ada", group=16, kept_bits=13),
    )
}


class Emulation(NamedTuple):
    """An adder whose sum is scaled and promoted to float32 after each `period` products."""

    adder: Accumulator | TensorCore
    period: int

    @staticmethod
    def of(
        adder: Accumulator | TensorCore,
        promote_every: int | None,
        depth: int,
        blocks: Iterable[int],
    ) -> Emulation:
        """Check `promote_every` against K, and against the factors' block sizes along K."""
        splitting = [block for block in blocks if block < depth]
        for block in splitting:
            hint = ". Quantize a weight as (out, in), and then take .T" if block == 1 else ""
            if block % adder.group:
                raise ValueError(
                    f"accumulator={adder!r} adds {adder.group} products at a time, so scales "
                    f"cannot change every {block} along K{hint}"
                )
            if promote_every is None:
                raise ValueError(
                    f"scales change every {min(splitting)} products along K, and "
                    f"accumulator={adder!r} applies them only when it promotes its sum: pass a "
                    f"promote_every that divides the blocks{hint}"
                )
        if promote_every is None:
            return Emulation(adder, depth)
        period = require_integer("promote_every", promote_every)
        if period < 1 or period % adder.group:
            raise ValueError(
                f"promote_every must be a positive multiple of {adder.group}, the number of "
                f"products that accumulator={adder!r} adds at a time; got {period}"
            )
        for block in splitting:
            if block % period:
                raise ValueError(
                    f"promote_every={period} must divide {block}, the size of a block along K"
                )
        return Emulation(adder, min(period, depth))


# How a back end is asked to sum.
Summation = Emulation | Literal["float32", "native"]
