"""Whether an output has the bits of sums that `matmul` can emulate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fp8kit._ops.matmul import matmul
from fp8kit._spec.accumulator import TENSOR_CORES
from fp8kit._spec.format import Format
from fp8kit.testing._matmul.factor import promotion_span
from fp8kit.testing._matmul.precision import FLOAT32, Reals
from fp8kit.testing._matmul.product import OutputTile, Product, Region


class StatedSums(NamedTuple):
    """The options of `matmul` that emulate one kernel."""

    accumulator: Any
    promote_every: int | None

    @property
    def cause(self) -> str:
        return f"{self.accumulator}{'_promoted' if self.promote_every else ''}"

    @property
    def options(self) -> str:
        promotion = f", promote_every={self.promote_every}" if self.promote_every else ""
        return f"accumulator={self.accumulator!r}{promotion}"

    def __str__(self) -> str:
        return f"the sums are those of {self.options}"

    def require_suitable(self, product: Product) -> None:
        """Raise if `matmul` would, given these options and the product's factors."""
        nothing = np.arange(0)
        self.predict(product.tile(Region(nothing, nothing, nothing)))

    def predict(self, tile: OutputTile) -> Reals:
        """What `matmul` gives."""
        sums = matmul(tile.a.operand(), tile.b.operand().mT, **self._asdict())
        return np.asarray(sums, np.float64)

    def slack(self, tile: OutputTile, predicted: Reals) -> Reals:
        """How far a kernel may stray, by scaling and promoting in another order than ours."""
        slack = 4 * FLOAT32.roundoff * np.abs(np.nan_to_num(predicted)) + FLOAT32.smallest_normal
        if self.promote_every:
            return np.maximum(slack, tile.typical(-(-tile.a.length // self.promote_every)))
        return slack

    def fits(self, tile: OutputTile) -> bool:
        """Whether emulation gives the outputs, up to float32 roundings of scales and promotions."""
        predicted = self.predict(tile)
        return bool((tile.distance(predicted) <= self.slack(tile, predicted)).all())


def options_for(product: Product) -> Iterator[StatedSums]:
    """The ways in which the known tensor cores can run a product."""
    factors, length = (product.a, product.b), product.a.length
    block = promotion_span(*factors)
    for name, core in TENSOR_CORES.items():
        if not {factor.element for factor in factors} <= set(map(Format.of, core.formats)):
            continue
        if not block:
            yield StatedSums(name, None)
        usual = {odd * core.group << n for odd in (1, 3) for n in range(length.bit_length())}
        for every in sorted(usual | {block}):
            if 0 < every < length and every % core.group == 0 and block % every == 0:
                yield StatedSums(name, every)
