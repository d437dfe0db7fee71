"""Whether an output has the bits of a tensor core's sums."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fp8kit._ops.matmul import matmul
from fp8kit._spec.accumulator import TENSOR_CORES
from fp8kit._spec.format import Format
from fp8kit.testing._matmul.factor import promotion_span
from fp8kit.testing._matmul.precision import FLOAT32
from fp8kit.testing._matmul.product import OutputTile, Product


class CoreOptions(NamedTuple):
    """The options of `matmul` that emulate one kernel."""

    accumulator: Any
    promote_every: int | None

    @property
    def cause(self) -> str:
        return f"{self.accumulator}{'_promoted' if self.promote_every else ''}"

    def __str__(self) -> str:
        promotion = f", promote_every={self.promote_every}" if self.promote_every else ""
        return f"the sums are those of accumulator={self.accumulator!r}{promotion}"

    def fits(self, tile: OutputTile) -> bool:
        """Whether emulation gives the outputs, up to float32 roundings of scales and promotions."""
        predicted = matmul(
            tile.a.scaled_array(),
            tile.b.scaled_array().mT,
            accumulator=self.accumulator,
            promote_every=self.promote_every,
        ).astype(np.float64)
        distance = tile.distance(predicted)
        slack = 4 * FLOAT32.roundoff * np.abs(np.nan_to_num(predicted)) + FLOAT32.smallest_normal
        if (distance <= slack).all():
            return True
        if not self.promote_every:
            return False
        return bool((distance <= tile.typical(-(-tile.a.length // self.promote_every))).all())


def options_for(product: Product) -> Iterator[CoreOptions]:
    """The ways in which the known tensor cores can run a product."""
    factors, length = (product.a, product.b), product.a.length
    block = promotion_span(*factors)
    for name, core in TENSOR_CORES.items():
        if not {factor.element for factor in factors} <= set(map(Format.of, core.formats)):
            continue
        if not block:
            yield CoreOptions(name, None)
        usual = {odd * core.group << n for odd in (1, 3) for n in range(length.bit_length())}
        for every in sorted(usual | {block}):
            if 0 < every < length and every % core.group == 0 and block % every == 0:
                yield CoreOptions(name, every)
