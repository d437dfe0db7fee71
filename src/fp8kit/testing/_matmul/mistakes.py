"""Mistakes in reading the operands, each as the product that the kernel then computes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fp8kit.testing._matmul.misreadings import MISREADINGS
from fp8kit.testing._matmul.precision import FLOAT32
from fp8kit.testing._matmul.product import OutputTile, Product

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

    for cause, variants, mixes in MISREADINGS:
        of_a, of_b = list(variants(product.a)), list(variants(product.b))
        for text, read in of_a:
            yield Mistake(cause, text.format("a"), replace(product, a=read()))
        for text, read in of_b:
            yield Mistake(cause, text.format("b"), replace(product, b=read()))
        for (first, read_a), (second, read_b) in itertools.product(of_a, of_b):
            if mixes or first == second:
                detail = f"{first.format('a')} and {second.format('b')}"
                yield Mistake(cause, detail, replace(product, a=read_a(), b=read_b()))

    a, b = product.a, product.b
    if (
        a.stored.words.shape == b.stored.words.shape
        and a.block == b.block
        and a.grid(a.block)[0] > 1
    ):
        swapped = replace(product, a=replace(a, stored=b.stored), b=replace(b, stored=a.stored))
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
