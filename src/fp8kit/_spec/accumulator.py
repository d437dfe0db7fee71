"""How tensor cores sum products. A chip is one line of `TENSOR_CORES`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_integer

Accumulator = Literal["float32", "native", "hopper", "ada"]


@dataclass(frozen=True)
class TensorCore:
    """It adds `group` products at a time to a sum, keeping `kept_bits` bits of fraction."""

    name: str
    group: int
    kept_bits: int
    formats: tuple[str, ...] = ("e4m3fn", "e5m2")

    def require_operand(self, option: str, element: Element) -> None:
        """Raise unless the hardware multiplies this type."""
        if element not in [Format.of(name) for name in self.formats]:
            raise TypeError(
                f"accumulator={self.name!r} multiplies only {' and '.join(self.formats)}, and "
                f"{option} holds {element}: quantize it to one, or use accumulator='float32'"
            )

    def period(self, promote_every: int | None, depth: int, blocks: Iterable[int]) -> int:
        """Products between promotions. `blocks` are the factors' block sizes along K."""
        splitting = [block for block in blocks if block < depth]
        for block in splitting:
            if block % self.group:
                hint = ". Quantize a weight as (out, in), and then take .T" if block == 1 else ""
                raise ValueError(
                    f"accumulator={self.name!r} adds {self.group} products at a time, so scales "
                    f"cannot change every {block} along K{hint}"
                )
        if promote_every is None:
            if splitting:
                raise ValueError(
                    f"scales change every {min(splitting)} products along K, and a tensor core "
                    "applies them only when it promotes its sum: pass a promote_every that "
                    "divides the blocks"
                )
            return depth
        period = require_integer("promote_every", promote_every)
        if period < 1 or period % self.group:
            raise ValueError(
                f"promote_every must be a positive multiple of {self.group}, the number of "
                f"products that accumulator={self.name!r} adds at a time; got {period}"
            )
        for block in splitting:
            if block % period:
                raise ValueError(
                    f"promote_every={period} must divide {block}, the size of a block along K"
                )
        return min(period, depth)


class Emulation(NamedTuple):
    """A tensor core whose sum is promoted to float32 after each `period` products."""

    core: TensorCore
    period: int


# How a back end is asked to sum.
Summation = Emulation | Literal["float32", "native"]

TENSOR_CORES = {
    core.name: core
    for core in (
        TensorCore("hopper", group=32, kept_bits=13),
        TensorCore("ada", group=16, kept_bits=13),
    )
}
