"""The audit of an output against the accumulator that its kernel is said to have."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from fp8kit._spec.accumulator import Accumulator
from fp8kit._spec.cast import DETERMINISTIC
from fp8kit.testing._matmul.emulation import StatedSums
from fp8kit.testing._matmul.factor import promotion_span
from fp8kit.testing._matmul.product import Product, Region
from fp8kit.testing._matmul.report import MatmulAudit
from fp8kit.testing._matmul.survey import spread_over
from fp8kit.testing._matmul.wording import places

Mask = npt.NDArray[np.bool_]

_MOST_NAMED = 3  # other accumulators that fit


def against_sums(product: Product, stated: StatedSums, by_bound: MatmulAudit) -> MatmulAudit:
    """The verdict under `stated`. The audit by the float32 bound gives the causes of a failure."""
    inexact, wrong = np.zeros((2, *product.actual.words.shape), bool)
    nonfinite = 0
    for region in product.regions():
        inexact[np.ix_(*region)], wrong[np.ix_(*region)] = _differences(product, region, stated)
        nonfinite += int((~np.isfinite(product.outputs(region))).sum())
    # The slack of a promoted float32 sum would hide another rounding, unless that fits bit for bit.
    others = list(_fitting_neighbours(product, stated, not wrong.any())) if inexact.any() else []
    wrong = inexact if others and not wrong.any() else wrong

    if wrong.any():
        lines = [f"FAILED: {wrong.sum()} of {wrong.size} outputs are not those of {stated.options}"]
        lines.append(_first_difference(product, stated, wrong))
        lines += [f"It fits {other.options}." for other in others[:_MOST_NAMED]]
        if not others:
            lines.append(f"Against the exact product: {by_bound._lines[0].partition(': ')[2]}.")
            lines += places(product, wrong)
    elif inexact.any():
        lines = [f"ok: the output is within float32 roundings of {stated.options}"]
    else:
        lines = [f"ok: {stated}"]
    if nonfinite:
        lines.append(f"{nonfinite} of {wrong.size} outputs are NaN or Inf, and prove little.")
    return replace(
        by_bound,
        ok=not wrong.any(),
        causes=by_bound.causes if wrong.any() else (),
        wrong=wrong.reshape(product.shape),
        _lines=tuple(lines),
    )


def _differences(product: Product, region: Region, sums: StatedSums) -> tuple[Mask, Mask]:
    """Which outputs differ from these sums at all, and which by more than scaling explains."""
    tile = product.tile(region)
    predicted = sums.predict(tile)
    distance = tile.distance(predicted)
    is_exact = not (sums.promote_every or product.a.is_scaled or product.b.is_scaled)
    return distance > 0, distance > (0 if is_exact else sums.slack(tile, predicted))


def _first_difference(product: Product, stated: StatedSums, wrong: Mask) -> str:
    position = int(wrong.argmax())
    tile = product.tile(Region(*np.unravel_index([position], wrong.shape)))
    index = tuple(map(int, np.unravel_index(position, product.shape)))
    expected = stated.predict(tile).item()
    return f"first at {index}: actual {tile.actual.item():.9g}, expected {expected:.9g}"


def _fitting_neighbours(
    product: Product, stated: StatedSums, exactly: bool
) -> Iterator[StatedSums]:
    """Accumulators of the stated format, with another rounding or group, that fit every output."""
    if not isinstance(stated.accumulator, Accumulator):
        return
    length, period = product.a.length, stated.promote_every or promotion_span(product.a, product.b)
    groups = {stated.accumulator.group, *(1 << n for n in range(length.bit_length() + 1))}
    sample = spread_over(product)
    for group in sorted(each for each in groups if period % each == 0):
        for rounding in DETERMINISTIC:
            other = stated._replace(
                accumulator=replace(stated.accumulator, rounding=rounding, group=group)
            )
            found = (_differences(product, at, other) for at in (sample, *product.regions()))
            if not any((inexact if exactly else wrong).any() for inexact, wrong in found):
                yield other
        if group >= length:
            return
