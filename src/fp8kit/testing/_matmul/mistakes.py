"""Mistakes in reading the operands, each as the product that the kernel then computes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fp8kit._spec.format import Format
from fp8kit.testing._matmul.factor import Factor
from fp8kit.testing._matmul.precision import FLOAT32
from fp8kit.testing._matmul.product import OutputTile, Product

_FNUZ_OF = {
    Format.of(fn): Format.of(fnuz) for fn, fnuz in [("e4m3fn", "e4m3fnuz"), ("e5m2", "e5m2fnuz")]
}
_FN_OF = {fnuz: fn for fn, fnuz in _FNUZ_OF.items()}
_TAILS = 3  # how many of the likeliest lengths are tried


class Mistake(NamedTuple):
    """A cause's name, a description of this case, and the product that the kernel computed."""

    cause: str
    detail: str
    product: Product


def mistakes_in(product: Product, samples: list[OutputTile]) -> Iterator[Mistake]:
    """Every mistake that would change these operands."""
    for kept in _likely_lengths(samples):
        length, a, b = product.a.length, product.a.head(kept), product.b.head(kept)
        detail = f"only the first {kept} of K = {length} products are summed"
        yield Mistake("dropped_tail", detail, replace(product, a=a, b=b))

    for cause, misread in _MISREADINGS.items():
        choices = [
            [("", factor)] + [(text.format(name), read) for text, read in misread(factor)]
            for name, factor in (("a", product.a), ("b", product.b))
        ]
        for (first, a), (second, b) in itertools.product(*choices):
            if detail := " and ".join(filter(None, (first, second))):
                yield Mistake(cause, detail, replace(product, a=a, b=b))

    a, b = product.a, product.b
    if a.scale.shape == b.scale.shape and a.block == b.block and _differ(a, b):
        swapped = replace(product, a=replace(a, scale=b.scale), b=replace(b, scale=a.scale))
        if a.scale.shape[1] > 1:
            yield Mistake("scales_transposed", "a and b have each other's scales", swapped)


def _likely_lengths(samples: list[OutputTile]) -> list[int]:
    """The lengths of K whose partial sums come nearest to the output."""
    length = samples[0].a.length
    misfit, visible = np.zeros(length), np.zeros(length, bool)
    for tile in samples:
        a, b = (np.moveaxis(factor.values(), 2, 0) for factor in (tile.a, tile.b))
        sums = np.cumsum(a[..., :, None] * b[..., None, :], axis=0)
        misfit += np.log1p(np.fmin(tile.distance(sums) / tile.typical(length), 1e30)).sum((1, 2, 3))
        # A correct float32 sum also loses a tail, if each product is below half its last place.
        absorbed = np.arange(length)[::-1, None, None, None] * FLOAT32.roundoff * tile.magnitude
        visible |= ~(np.abs(sums - tile.exact) <= absorbed).all((1, 2, 3))
    # Of lengths that fit equally well, a kernel's is likeliest to be a multiple of a power of two.
    lengths = np.flatnonzero(visible[:-1]) + 1
    best = np.lexsort((-(lengths & -lengths), misfit[lengths - 1]))[:_TAILS]
    return sorted(map(int, lengths[best]))


def _read_as(twins: dict[Format, Format], factor: Factor) -> Iterator[tuple[str, Factor]]:
    if isinstance(factor.element, Format) and (twin := twins.get(factor.element)):
        yield f"{{}} is read as {twin}", replace(factor, element=twin)


def _missing(factor: Factor) -> Iterator[tuple[str, Factor]]:
    if factor.is_scaled:
        yield "{}'s scales are not applied", replace(factor, scale=np.ones_like(factor.scale))


def _inverted(factor: Factor) -> Iterator[tuple[str, Factor]]:
    if factor.is_scaled:
        yield "{} is divided by its scales", replace(factor, scale=np.reciprocal(factor.scale))


def _transposed(factor: Factor) -> Iterator[tuple[str, Factor]]:
    scale = factor.scale
    # Row-major memory read as column-major, and the reverse. For a square they are the same.
    layouts = [scale.mT.reshape(scale.shape)]
    if scale.shape[1] != scale.shape[2]:
        layouts.append(scale.reshape(scale.mT.shape).mT)
    for layout in layouts:
        if _differ(read := replace(factor, scale=layout), factor):
            yield "{}'s scales are read with their axes swapped", read
    lines, length = factor.words.shape[1:]
    if lines == length and factor.block[0] != factor.block[1]:
        turned = replace(factor, scale=scale.mT, block=factor.block[::-1])
        yield "{}'s scales are applied along the wrong axis", turned


def _differ(one: Factor, other: Factor) -> bool:
    return not np.array_equal(one.scale, other.scale, equal_nan=True)


_MISREADINGS: dict[str, Callable[[Factor], Iterator[tuple[str, Factor]]]] = {
    "fn_as_fnuz": lambda factor: _read_as(_FNUZ_OF, factor),
    "fnuz_as_fn": lambda factor: _read_as(_FN_OF, factor),
    "scales_inverted": _inverted,
    "scales_missing": _missing,
    "scales_transposed": _transposed,
}
