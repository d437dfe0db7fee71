"""Which causes fit a product's errors: the simplest and sharpest explanations are tried first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fp8kit.testing._matmul import short_sums
from fp8kit.testing._matmul.emulation import options_for
from fp8kit.testing._matmul.mistakes import Mistake, mistakes_in
from fp8kit.testing._matmul.precision import BFLOAT16, FLOAT16, Precision
from fp8kit.testing._matmul.product import OutputTile, Product
from fp8kit.testing._matmul.survey import Survey

_SHARPER = 16  # how many times smaller the errors must become for a mistake to be believed
_LEAST_FACTOR = 1e-3  # a factor nearer to 1 can be the bias of a long sum


class Diagnosis(NamedTuple):
    """An explanation that fits every output, or a mere remark if `cause` is None.

    `is_mistake` says that the kernel computed another product, and did not just round coarsely.
    """

    cause: str | None
    detail: str
    is_mistake: bool = False


def diagnose(product: Product, survey: Survey) -> list[Diagnosis]:
    """Explain errors that float32 does not usually make, whether or not they miss the bound.

    The bound grows with K and float32's errors with its root, so a long sum has room inside the
    bound for a tensor core's errors, or for a lost product.
    """
    if not (product.a.length and survey.unusual.any()):
        return []
    samples = [product.tile(survey.suspects), product.tile(survey.spread)]
    # An output of zeros has no telling cause: any underflow gives it, as does an idle kernel.
    if not any(each.actual.any() for each in samples):
        return []
    # Equal outputs err alike, so inside the bound they are one coincidence and not evidence.
    few = np.unique(samples[1].actual).size < short_sums.LEAST_EVIDENCE
    if survey.ratio <= 1 and few:
        return []
    return [*_causes(product, survey), *_common_factor(samples)]


def _causes(product: Product, survey: Survey) -> list[Diagnosis]:
    # An output that was widened afterwards shows its rounding in its values.
    views = [product, *(replace(product, precision=each) for each in _narrower_types(product))]
    for view in views:
        for group in _candidates(view, survey, widened=view is not product):
            if found := list(group):
                return found
    return [Diagnosis(*each) for each in short_sums.explain(views, survey.spread)]


def _common_factor(samples: list[OutputTile]) -> Iterator[Diagnosis]:
    """Remark on outputs that are all off by one factor, which many different mistakes cause."""
    actual, exact = samples[1].actual, samples[1].exact
    factor = (actual * exact).sum() / (exact * exact).sum()
    if np.unique(actual).size < short_sums.LEAST_EVIDENCE or not np.isfinite(factor):
        return
    if abs(factor - 1) > max(_LEAST_FACTOR, 4 * samples[1].precision.roundoff) and all(
        (
            np.abs(tile.actual - factor * tile.exact)
            <= abs(factor) * tile.typical(tile.a.length)
            + 2 * tile.precision.roundoff * np.abs(tile.actual)
        ).all()
        for tile in samples
    ):
        detail = f"The outputs of a sample are {factor:.4g} times the exact ones"
        yield Diagnosis(None, f"{detail}, as a wrong scale would make them.")


def _candidates(product: Product, survey: Survey, widened: bool) -> Iterator[Iterable[Diagnosis]]:
    """Groups of explanations that are equally good. Each is worked out only if it is asked for."""

    def fits(candidate: Product, test: Callable[[OutputTile], bool]) -> bool:
        samples = survey.suspects, survey.spread
        return all(test(candidate.tile(part)) for part in (*samples, *candidate.regions()))

    def tensor_cores(candidate: Product) -> Iterator[Diagnosis]:
        for options in options_for(candidate):
            if fits(candidate, options.fits):
                yield Diagnosis(options.cause, str(options))

    def is_sharper(candidate: Product) -> bool:
        """Whether assuming `candidate` shrinks most of the large errors `_SHARPER`-fold."""
        # A biased sum can come near the product of a shorter K, but it does not land on it.
        after = candidate.tile(survey.suspects), candidate.tile(survey.spread)
        mended = [
            (_SHARPER * new.error <= old.error)[old.error > old.typical(product.a.length)]
            for old, new in zip(samples, after, strict=True)
        ]
        return bool(4 * sum(map(np.sum, mended)) >= 3 * sum(map(len, mended)))

    def fitting(test: Callable[[OutputTile], bool], remark: str = "") -> Iterator[Diagnosis]:
        for mistake in mistakes:
            if fits(mistake.product, test):
                yield Diagnosis(mistake.cause, mistake.detail + remark, is_mistake=True)

    def rounded_before_tensor_scales() -> Iterator[Diagnosis]:
        # A tensor scale that was itself rounded would make all outputs err alike.
        spread = np.nanstd(samples[1].actual / samples[1].exact)
        for precision in (FLOAT16, BFLOAT16):
            is_rounded = partial(_is_rounded_to, precision)
            if spread > precision.roundoff / 8 and fits(product, is_rounded):
                detail = f"the right sums were rounded to {precision.name}, and then scaled"
                yield Diagnosis("rounded_output", detail)
                return

    def on_tensor_cores(mistake: Mistake) -> Iterator[Diagnosis]:
        is_emulated = any(options_for(mistake.product))
        if is_emulated and _median_error(mistake.product.tile(survey.spread)) <= _median_error(
            samples[1]
        ):
            for core in tensor_cores(mistake.product):
                yield Diagnosis(mistake.cause, f"{mistake.detail}, and {core.detail}", True)

    def rounded_operands() -> Iterator[Diagnosis]:
        for precision in (BFLOAT16, FLOAT16):
            a, b = (replace(each, rounding=precision) for each in (product.a, product.b))
            for who, left, right in (("a", a, product.b), ("b", product.a, b), ("a and b", a, b)):
                candidate = replace(product, a=left, b=right)
                if is_sharper(candidate) and fits(candidate, _is_typical):
                    detail = f"the values of {who} were rounded to {precision.name} first"
                    yield Diagnosis("rounded_operands", detail)
                    return

    if widened and fits(product, _is_typical):
        name = product.precision.name
        yield [Diagnosis("rounded_output", f"the right sums were rounded to {name} and widened")]
    samples = [product.tile(survey.suspects), product.tile(survey.spread)]
    mistakes = [each for each in mistakes_in(product, samples) if is_sharper(each.product)]
    yield [*tensor_cores(product), *fitting(_is_typical)]
    yield (found for each in mistakes_in(product, samples) for found in on_tensor_cores(each))
    yield rounded_operands()
    if not all(map(_is_bounded, samples)):
        yield fitting(_is_bounded)
        if product.a.tensor_scale != 1 or product.b.tensor_scale != 1:
            yield rounded_before_tensor_scales()
        # Rounding shows in many outputs. It must not excuse a few that a mistake does not explain.
        mistakes = [each for each in mistakes if _is_noisy(each.product.tile(survey.spread))]
        yield fitting(_is_near, ", and the rest is as small as 16-bit rounding")


def _is_typical(tile: OutputTile) -> bool:
    return bool((tile.error <= tile.typical(tile.a.length)).all())


def _is_bounded(tile: OutputTile) -> bool:
    return bool((tile.error <= tile.bound()).all())


def _is_rounded_to(precision: Precision, tile: OutputTile) -> bool:
    allowed = precision.roundoff * np.abs(tile.exact) + 2 * tile.typical(tile.a.length)
    return bool((tile.error <= allowed).all())


def _is_near(tile: OutputTile) -> bool:
    """Whether rounding the operands and the sums to bfloat16 could leave these errors."""
    return bool((tile.error <= BFLOAT16.roundoff * tile.sum_size).all())


def _is_noisy(tile: OutputTile) -> bool:
    return bool((tile.error > tile.typical(tile.a.length)).mean() > 1 / 16)


def _median_error(tile: OutputTile) -> float:
    return float(np.median(tile.error))


def _narrower_types(product: Product) -> Iterator[Precision]:
    """The 16-bit type that holds every value of a wider output, if there is one."""
    for precision in (BFLOAT16, FLOAT16) if product.precision.bits > FLOAT16.bits else ():
        if all(precision.holds(product.outputs(part)) for part in product.regions()):
            yield precision
            return
