"""Whether an output was summed in a 16-bit type.

There are too many orders of summation to try, and the worst-case bound of such a sum admits nearly
any output. So the claim needs evidence: either a common order gives most of a sample's very bits,
or the sums lie on a 16-bit grid although the output's type is finer. Then every output must have
an error like those of the sample, so that a second, local fault is not explained away.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit.testing._matmul.factor import promotion_span
from fp8kit.testing._matmul.precision import BFLOAT16, FLOAT16, FLOAT32, Precision, Reals
from fp8kit.testing._matmul.product import OutputTile, Product, Region

LEAST_EVIDENCE = 4  # the fewest outputs that count as evidence
_OUTLIER = 8  # times the 90th percentile of the errors' deviations; 13 sigma if they were normal


class ShortSum(NamedTuple):
    """A running sum's type, and whether it sums the elements before they are scaled."""

    precision: Precision
    unscaled: bool

    @property
    def cause(self) -> str:
        return f"{self.precision.name}_accumulator"


class Replay(NamedTuple):
    """What one order of summation gives for the sample."""

    order: str
    sums: Reals
    is_one_rounding: bool = False


def explain(views: list[Product], spread: Region) -> list[tuple[str | None, str]]:
    """Causes and their details, or else a remark.

    The views are the product, and the same with a 16-bit output if it may have been widened.
    """
    product, sample = views[0], views[0].tile(spread)
    choices = (False, True) if sample.a.is_scaled or sample.b.is_scaled else (False,)
    accumulators = itertools.starmap(ShortSum, itertools.product((FLOAT16, BFLOAT16), choices))
    replays = {each: list(_replay(sample, each)) for each in accumulators}
    for test, view in [*((_reproduced, each) for each in views), (_on_a_grid, product)]:
        tile = view.tile(spread)
        found = [test(view, tile, each, orders) for each, orders in replays.items()]
        if any(found):
            return list(filter(None, found))
    # A sum in the output's own type shows only by its errors' size, which proves nothing.
    own = ShortSum(product.precision, unscaled=False)
    if (
        own in replays
        and _errs_like_replays(sample, own, replays[own])
        and _errors_are_alike(product, sample, own, sample.actual)
    ):
        name = own.precision.name
        return [(None, f"A {name} accumulator errs this much, but no common order gives the bits.")]
    return []


def _reproduced(
    product: Product, sample: OutputTile, accumulator: ShortSum, orders: list[Replay]
) -> tuple[str, str] | None:
    """The cause, if one order of summation reproduces the bits of most of the sample."""
    wrong = (sample.error > sample.typical(sample.a.length)) & ~np.isnan(sample.actual)
    best = max(orders, key=lambda each: int(_agrees(sample, each.sums).sum()))
    agrees = _agrees(sample, best.sums)
    if (wrong & agrees).sum() < max(LEAST_EVIDENCE, 3 * (~agrees).sum()):
        return None
    if not _errors_are_alike(product, sample, accumulator, best.sums):
        return None
    name = accumulator.precision.name
    if best.is_one_rounding:
        return "rounded_output", f"the right sums were rounded to {name}, and then scaled"
    detail = f"a {name} sum {best.order} gives the bits of a sample"
    return accumulator.cause, f"{detail}, and all other errors are of that size"


def _on_a_grid(
    product: Product, sample: OutputTile, accumulator: ShortSum, orders: list[Replay]
) -> tuple[str, str] | None:
    """The cause, if the accumulator's type holds every output and explains the errors' size."""
    precision, unscaled = accumulator
    if not (
        product.precision.bits > precision.bits
        and _is_on_grid(sample, accumulator)
        # float16 holds bfloat16's values too.
        and not (precision is FLOAT16 and _is_on_grid(sample, ShortSum(BFLOAT16, unscaled)))
        and _errs_like_replays(sample, accumulator, orders)
        and all(_is_on_grid(product.tile(part), accumulator) for part in product.regions())
        and _errors_are_alike(product, sample, accumulator, sample.actual)
    ):
        return None
    value = f"{precision.name} value{' times its scales' * unscaled}"
    detail = f"every output is a {value}, with errors as from some order of such a sum"
    if precision.holds(sample.actual):
        detail += f" (if you widened a {precision.name} output, pass it as it was)"
    return accumulator.cause, detail


def _errs_like_replays(sample: OutputTile, accumulator: ShortSum, orders: list[Replay]) -> bool:
    """Whether the errors are more than one rounding's, and no more than the worst order's."""
    errors = _errors(sample, accumulator, sample.actual)
    errors = errors[np.isfinite(errors) & (sample.magnitude > 0)]
    if errors.size < LEAST_EVIDENCE:
        return False
    known = [_errors(sample, accumulator, each.sums) for each in orders]
    known = [each[np.isfinite(each) & (sample.magnitude > 0)] for each in known]
    known = [each for each in known if each.size]
    size = np.quantile(np.abs(errors), 0.9)
    beyond_one_rounding = np.abs(sample.actual - sample.exact) > (
        accumulator.precision.roundoff * np.abs(sample.exact)
    )
    return bool(
        known
        and beyond_one_rounding.sum() >= max(LEAST_EVIDENCE, errors.size / 20)
        and size <= 2 * max(np.quantile(np.abs(each), 0.9) for each in known)
        # Rounding to nearest has no bias, but for the small products that a large sum swallows.
        and abs(errors.mean())
        <= 2 * max(abs(each.mean()) for each in known) + 4 * errors.std() / math.sqrt(errors.size)
    )


def _replay(tile: OutputTile, accumulator: ShortSum) -> Iterator[Replay]:
    """Sum the tile in the accumulator's type, in each common order.

    Where scales change along K, an unscaled sum is promoted to float32 and starts anew.
    """
    factors, length = (tile.a, tile.b), tile.a.length
    span, scales = length, np.ones((1, 1, 1, 1))
    if accumulator.unscaled:
        span = promotion_span(*factors) or length
        starts = np.arange(0, length, span)
        scales = _outer(*(each.scale[..., starts // each.block[1]] for each in factors))
    products = _outer(
        *(each.elements() if accumulator.unscaled else each.values() for each in factors)
    )
    terms = _in_groups(products, span).swapaxes(0, 1)  # (span, spans, matrices, rows, columns)
    round = accumulator.precision.round

    def finish(order: str, sums: Reals, is_one_rounding: bool = False) -> Replay:
        return Replay(order, (sums * scales).sum(0), is_one_rounding)

    for group in (1 << n for n in range((span - 1).bit_length() + 1)):
        addends = _in_groups(terms, group).sum(1)
        # A kernel may or may not round each group before adding it. Both run at once.
        sums = np.zeros((2, *addends.shape[1:]))
        for pair in np.stack([addends, round(addends)], axis=1):
            sums = round(sums + pair)
        order = f"in groups of {group}" if group > 1 else "of one product at a time"
        yield from (finish(order, each, group >= length and accumulator.unscaled) for each in sums)
    terms = round(terms)
    while len(terms) > 1:
        terms = round(_in_groups(terms, 2).sum(1))
    yield finish("in pairs", terms[0])


def _outer(a: npt.NDArray[np.floating], b: npt.NDArray[np.floating]) -> Reals:
    """Each product, by k, matrix, row and column."""
    a, b = (np.ascontiguousarray(np.moveaxis(each, 2, 0), np.float64) for each in (a, b))
    return np.multiply(a[..., :, None], b[..., None, :], dtype=np.float64)


def _in_groups(terms: Reals, size: int) -> Reals:
    """The first axis as groups of a size, the last one padded with zeros."""
    if missing := -len(terms) % size:
        terms = np.concatenate([terms, np.zeros((missing, *terms.shape[1:]))])
    return terms.reshape(-1, size, *terms.shape[1:])


def _agrees(tile: OutputTile, sums: Reals) -> npt.NDArray[np.bool_]:
    return tile.distance(sums) <= 16 * FLOAT32.roundoff * tile.sum_size


def _is_on_grid(tile: OutputTile, accumulator: ShortSum) -> bool:
    if not accumulator.unscaled:
        return accumulator.precision.holds(tile.actual)
    if promotion_span(tile.a, tile.b):
        return False
    scale = _outer(tile.a.scale, tile.b.scale)[0]
    nearest = accumulator.precision.round(tile.actual / scale) * scale
    slack = 4 * FLOAT32.roundoff * np.abs(nearest)
    return bool(((tile.distance(nearest) <= slack) | ~np.isfinite(tile.actual)).all())


def _errors(tile: OutputTile, accumulator: ShortSum, sums: Reals) -> Reals:
    """The errors of `sums`, in roundings of a large partial sum. Positive is away from zero."""
    precision = accumulator.precision
    floor = FLOAT32.smallest_normal if accumulator.unscaled else precision.smallest_normal
    unit = precision.roundoff * (tile.sum_size + floor)
    return (sums - tile.exact) / np.copysign(unit, tile.exact)


def _errors_are_alike(
    product: Product, sample: OutputTile, accumulator: ShortSum, sums: Reals
) -> bool:
    """Whether no output of the whole product is an outlier beside these sums of the sample."""
    errors = _errors(sample, accumulator, sums)
    errors = errors[np.isfinite(errors) & (sample.magnitude > 0)]
    if errors.size >= LEAST_EVIDENCE:
        centre = float(np.median(errors))
        width = _OUTLIER * np.quantile(np.abs(errors - centre), 0.9) + 1
    else:  # nearly all overflowed
        centre, width = 0, 2 * math.sqrt(sample.a.length) + 1
    overflows = bool((~np.isfinite(sums) & np.isfinite(sample.exact)).any())
    for tile in map(product.tile, product.regions()):
        errors = _errors(tile, accumulator, tile.actual)
        rounding = tile.precision.roundoff / accumulator.precision.roundoff
        low, high = min(centre - width, 0) - rounding, max(centre + width, 0) + rounding
        fits = ((low <= errors) & (errors <= high)) | (tile.error == 0)
        if overflows and not fits.all():
            fits |= ~np.isfinite(tile.actual) & _can_overflow(tile, accumulator)
        if not fits.all():
            return False
    return True


def _can_overflow(tile: OutputTile, accumulator: ShortSum) -> npt.NDArray[np.bool_]:
    magnitude = tile.magnitude
    if accumulator.unscaled:
        a, b = (np.abs(each.elements(), dtype=np.float64) for each in (tile.a, tile.b))
        magnitude = a @ b.mT
    # Roundings can carry a sum somewhat above the exact one.
    return 1.1 * magnitude >= accumulator.precision.overflow
