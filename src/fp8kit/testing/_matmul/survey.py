"""One pass that holds every output to the bound, and picks the samples to try causes on."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit.testing._matmul.factor import Indices
from fp8kit.testing._matmul.precision import Reals
from fp8kit.testing._matmul.product import Product, Region

# A sample has at most so many outputs, and so many products behind them.
_SAMPLE_OUTPUTS = 400
_SAMPLE_PRODUCTS = 1 << 21
_SUSPECTS = 8


class Survey(NamedTuple):
    """Where the errors lie.

    Attributes:
        wrong: Which outputs miss the bound, by matrix, row and column.
        unusual: Which outputs are wrong, or err more than float32 sums typically do.
        ratio: The largest error, as a multiple of its bound.
        overflowed: How many outputs pass only because float32 can overflow there.
        worst: The output with that ratio.
        suspects: The worst output, and others with large ratios.
        spread: Outputs from all over, chosen without regard to their errors.
    """

    wrong: npt.NDArray[np.bool_]
    unusual: npt.NDArray[np.bool_]
    ratio: float
    overflowed: int
    worst: Region
    suspects: Region
    spread: Region


def survey_of(product: Product) -> Survey:
    """Judge a product that has at least one output."""
    sizes = product.actual.words.shape
    wrong, unusual, overflowed = np.zeros(sizes, bool), np.zeros(sizes, bool), 0
    # The largest ratio of each row, and its column.
    peaks, columns = np.zeros(sizes[:2]), np.zeros(sizes[:2], np.intp)
    for region in product.regions():
        tile, rows = product.tile(region), np.ix_(region.matrices, region.rows)
        ratios = np.where(tile.error > 0, tile.error / tile.bound(), 0)
        ratios[(ratios > 1) & np.isinf(tile.actual)] = np.inf
        wrong[np.ix_(*region)] = ratios > 1
        unusual[np.ix_(*region)] = (ratios > 1) | (tile.error > tile.typical(product.a.length))
        overflowed += int((tile.overflowed & np.isfinite(tile.exact)).sum())
        higher = ratios.max(2) > peaks[rows]
        columns[rows] = np.where(higher, region.columns[ratios.argmax(2)], columns[rows])
        peaks[rows] = np.maximum(peaks[rows], ratios.max(2))

    worst = _highest(peaks, columns, 1)
    suspects = _highest(peaks, columns, min(_SUSPECTS, math.isqrt(_sample_size(product))))
    spread = spread_over(product)
    return Survey(wrong, unusual, float(peaks.max()), overflowed, worst, suspects, spread)


def _highest(peaks: Reals, columns: Indices, count: int) -> Region:
    matrix = peaks.max(1).argmax()
    rows = np.argsort(-peaks[matrix], kind="stable")[:count]
    return Region(np.array([matrix]), rows, np.unique(columns[matrix, rows]))


def _sample_size(product: Product) -> int:
    return max(1, min(_SAMPLE_OUTPUTS, _SAMPLE_PRODUCTS // max(1, product.a.length)))


def spread_over(product: Product) -> Region:
    """A sample of outputs from all over a product."""
    sizes, outputs = product.actual.words.shape, _sample_size(product)
    rows = min(sizes[1], max(math.isqrt(outputs), outputs // sizes[2]))
    columns = min(sizes[2], outputs // rows)
    counts = min(sizes[0], outputs // (rows * columns)), rows, columns
    # Not evenly spaced, which could fall in step with a kernel's tiles; but the same in each run.
    random = np.random.default_rng(0)
    pairs = zip(sizes, counts, strict=True)
    return Region(*(random.choice(size, count, replace=False) for size, count in pairs))
