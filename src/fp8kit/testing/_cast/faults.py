"""Sorting wrong results by the kind of fault that they show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.hard_inputs import ladder
from fp8kit.testing._cast.chance import RepeatedCasts
from fp8kit.testing._cast.model import IdealCast, judged, same
from fp8kit.testing._cast.report import CastExample
from fp8kit.testing._cast.subject import Floats, Mask
from fp8kit.testing._cast.trials import Trial

# The types through which a cast may round twice. Of two that fit equally, the first is named.
_INTERMEDIATE_TYPES = ("float32", "float16", "bfloat16")

# A kind of fault: its name, the results that it describes, and a remark.
_Kind = tuple[str, Mask, str]


class Fault(NamedTuple):
    """One kind of wrong result, as inputs of one source type show it."""

    name: str
    example: CastExample
    remark: str


def faults_of(trial: Trial, model: IdealCast) -> Iterator[Fault]:
    """Each wrong result counts toward the first kind of fault that describes it."""
    expected, fits = model.expected(trial), model.fits(trial)
    wrong = ~fits & judged(trial, model.format)
    if not wrong.any():
        return
    for name, described, remark in _fault_kinds(trial, model, expected, wrong.copy()):
        if (hits := wrong & described).any():
            wrong &= ~hits
            example = _example(trial.source, hits, trial.x, trial.actual, expected)
            remarks = filter(None, (remark, _length_remark(trial, hits, fits, model)))
            yield Fault(name, example, ", ".join(remarks))


def bias_of(draws: RepeatedCasts) -> Iterator[Fault]:
    """The fault of a stochastic rounding whose mean is not its input."""
    if draws.biased.any():
        example = _example(draws.source, draws.biased, draws.x, draws.mean, draws.x)
        yield Fault("biased rounding", example, "on average")


def _fault_kinds(trial: Trial, model: IdealCast, expected: Floats, wrong: Mask) -> Iterator[_Kind]:
    """Every kind of fault, the most specific first."""
    format, x, actual = model.format, trial.x, trial.actual
    size, right, got = np.abs(x), np.abs(expected), np.abs(actual)
    steps = ladder(format)
    gap = np.minimum(np.searchsorted(steps, size, "right") - 1, steps.size - 2)
    low, high = steps[gap], steps[gap + 1]
    signed_rightly = (np.signbit(actual) == np.signbit(x)) | (actual == 0)
    is_neighbour = ((got == low) | (got == high)) & signed_rightly

    yield "invalid code", trial.no_code, ""
    yield "lost NaN", np.isnan(x), ""
    yield "wrong sign of zero", (actual == 0) & (expected == 0), ""
    yield "NaN for negative zero", np.signbit(x) & (expected == 0) & np.isnan(actual), ""
    yield "wrong zero", x == 0, ""
    is_positive_neighbour = (actual > 0) & ((actual == low) | (actual == high))
    unsigned = (x < 0) & (is_positive_neighbour | model.fits(trial, size)) & ~np.isnan(actual)
    yield "dropped sign", unsigned, ""
    yield "wrong infinity", np.isinf(x), ""
    yield from _double_rounding(trial, model, wrong & np.isfinite(x) & ~unsigned)
    yield "missed overflow", (size > format.max) & ~np.isfinite(right) & np.isfinite(got), ""
    yield "false overflow", np.isfinite(right) & ~np.isfinite(got) & (high > format.max), ""
    yield "wrong overflow", (size > format.max) & ~is_neighbour, ""

    flushed = (size < format.smallest_normal) & (actual == 0)
    if (wrong & flushed & (size == low)).any():  # even those that need no rounding
        yield "flushed subnormal", flushed, ""
    # The mantissa wraps to zero, and the exponent stays.
    start = np.where(high > format.smallest_normal, high / 2, 0)
    carries = (right == high) & (np.frexp(high)[0] == 0.5) & (high >= format.smallest_normal)
    yield "lost carry", carries & (got == start) & ~is_neighbour, ""
    if model.rounding in ("nearest_even", "nearest_away"):
        yield "wrong tie", is_neighbour & (2 * size == low + high), ""
    yield "wrong rounding", is_neighbour & (size != low), ""
    yield "not in the format", ~np.isin(got, np.abs(format.values)) & ~np.isnan(got), ""
    yield "wrong value", wrong, ""


def _double_rounding(trial: Trial, model: IdealCast, wrong: Mask) -> Iterator[_Kind]:
    """The intermediate type that explains most wrong results, if the function follows it."""
    x, expected = trial.x, model.expected(trial)
    routes = []
    for name in _INTERMEDIATE_TYPES:
        nearest = x.astype(NUMPY.dtype(name)).astype(np.float64)
        cut = (x.view(np.int64) & -(1 << 52 - FLOATS[name].mantissa_bits)).view(np.float64)
        for verb, first in (("rounded", nearest), ("truncated", np.where(np.isnan(x), x, cut))):
            matters = ~same(model.expected(trial, first), expected)
            follows = matters & model.fits(trial, first)
            if (follows & wrong).any() and follows.sum() >= 0.9 * matters.sum():
                routes.append(("double rounding", follows & wrong, f"first {verb} to {name}"))
    if routes:
        yield max(routes, key=lambda route: int(route[1].sum()))


def _example(source: str, hits: Mask, x: Floats, actual: Floats, expected: Floats) -> CastExample:
    """The input of least magnitude among `hits`."""
    index = np.flatnonzero(hits)
    at = index[np.lexsort((np.signbit(x[index]), np.abs(x[index])))[0]]
    return CastExample(source, float(x[at]), float(actual[at]), float(expected[at]))


def _length_remark(trial: Trial, hits: Mask, fits: Mask, model: IdealCast) -> str:
    """A remark if the fault shows only in short arrays (scalar code), or only in long ones."""
    if model.rounding == "stochastic":  # the same input may give another result by chance
        return ""
    bits = trial.x.view(np.uint64)
    for name, path in (("short", trial.short), ("long", ~trial.short)):
        if path[hits].all() and np.isin(bits[hits], bits[fits & ~path]).any():
            return f"only in {name} arrays"
    return ""
