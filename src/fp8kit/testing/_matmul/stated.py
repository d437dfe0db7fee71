"""The audit of an output against the accumulator that its kernel is said to have."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from fp8kit._spec.accumulator import Accumulator
from fp8kit._spec.cast import ROUNDINGS
from fp8kit.testing._matmul.emulation import StatedSums
from fp8kit.testing._matmul.factor import promotion_span
from fp8kit.testing._matmul.product import Product, Region
from fp8kit.testing._matmul.report import MatmulAudit
from fp8kit.testing._matmul.survey import spread_over
from fp8kit.testing._matmul.wording import places

_MOST_NAMED = 3  # other accumulators that fit


def against_sums(product: Product, stated: StatedSums, by_bound: MatmulAudit) -> MatmulAudit:
    """The verdict under `stated`. The audit by the float32 bound gives the causes of a failure."""
    wrong = np.zeros(product.actual.words.shape, bool)
    for region in product.regions():
        wrong[np.ix_(*region)] = _differs(product, region, stated)
    if not wrong.any():
        lines = [f"ok: {stated}"]
    else:
        lines = [f"FAILED: {wrong.sum()} of {wrong.size} outputs are not those of {stated.options}"]
        lines.append(_first_difference(product, stated, wrong))
        fitting = [f"It fits {other.options}." for other in _fitting_neighbours(product, stated)]
        lines += fitting[:_MOST_NAMED]
        if not fitting:
            lines.append(f"Against the exact product: {by_bound._lines[0].partition(': ')[2]}.")
            lines += places(product, wrong)
    return replace(
        by_bound,
        ok=not wrong.any(),
        causes=by_bound.causes if wrong.any() else (),
        wrong=wrong.reshape(product.shape),
        _lines=tuple(lines),
    )


def _differs(product: Product, region: Region, sums: StatedSums) -> npt.NDArray[np.bool_]:
    tile = product.tile(region)
    predicted = sums.predict(tile)
    is_exact = not (sums.promote_every or product.a.is_scaled or product.b.is_scaled)
    return tile.distance(predicted) > (0 if is_exact else sums.slack(tile, predicted))


def _first_difference(product: Product, stated: StatedSums, wrong: npt.NDArray[np.bool_]) -> str:
    position = int(wrong.argmax())
    tile = product.tile(Region(*np.unravel_index([position], wrong.shape)))
    index = tuple(map(int, np.unravel_index(position, product.shape)))
    expected = stated.predict(tile).item()
    return f"first at {index}: actual {tile.actual.item():.9g}, expected {expected:.9g}"


def _fitting_neighbours(product: Product, stated: StatedSums) -> Iterator[StatedSums]:
    """Accumulators of the stated format, with another rounding or group, that fit every output."""
    if not isinstance(stated.accumulator, Accumulator):
        return
    length, period = product.a.length, stated.promote_every or promotion_span(product.a, product.b)
    groups = {stated.accumulator.group, *(1 << n for n in range(length.bit_length() + 1))}
    sample = spread_over(product)
    for group in sorted(each for each in groups if period % each == 0):
        for rounding in (each for each in ROUNDINGS if each != "stochastic"):
            other = stated._replace(
                accumulator=replace(stated.accumulator, rounding=rounding, group=group)
            )
            if not any(_differs(product, at, other).any() for at in (sample, *product.regions())):
                yield other
        if group >= length:
            return
