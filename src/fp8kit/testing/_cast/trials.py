"""Trying a function on hard inputs of each type, and leaving out what it refuses."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.hard_inputs import hard_inputs, ladder
from fp8kit.testing._cast.subject import AuditedCast, Floats, Mask, RefusedError

# Shorter than any vector, so that these arrays take a kernel's scalar path.
_SHORT_LENGTH = 3
_SHORT_CALLS = 32
_RANDOM_INPUTS = 1 << 14


class Trial(NamedTuple):
    """The inputs of one type, and the function's results."""

    source: str
    x: Floats
    actual: Floats
    no_code: Mask
    hard: Mask  # from `hard_inputs`, and not from `_bulk_inputs`
    short: Mask  # passed in a short array
    result: Element
    refusal: str  # which inputs were left out, and why


def trial_of(subject: AuditedCast, source: str) -> Trial:
    """Raises `RefusedError` if the function does not even take this type's ordinary values."""
    format = subject.format
    hard = hard_inputs(format, source)
    x = np.concatenate([hard, _bulk_inputs(format, hard.dtype)])
    values = x.astype(np.float64)

    refusal, errors = "", []
    for left_out, kept in _subsets(values, format):
        try:
            calls = [subject.call_shuffled(x[kept])]
        except RefusedError as error:
            errors.append(error)
            continue
        if errors:
            refusal = f"{left_out} ({errors[0]})"
        break
    else:
        raise errors[-1]

    indices = [np.flatnonzero(kept)]
    for few in _short_arrays(values, indices[0][indices[0] < hard.size], format):
        with contextlib.suppress(RefusedError):  # it may take only whole blocks
            calls.append(subject.call(x[few]))
            indices.append(few)
    index = np.concatenate(indices)
    return Trial(
        source,
        values[index],
        np.concatenate([call.values for call in calls]),
        np.concatenate([call.no_code for call in calls]),
        index < hard.size,
        np.arange(index.size) >= indices[0].size,
        calls[0].element,
        refusal,
    )


def _bulk_inputs(format: Format, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """Every value of a 16-bit type, or random ones in each of the format's gaps."""
    if dtype.itemsize == 2:
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        return every if format.nan else every[~np.isnan(every)]
    rng, steps = np.random.default_rng(0), ladder(format)
    gap = rng.integers(steps.size - 1, size=_RANDOM_INPUTS)
    spread = rng.uniform(steps[gap], steps[gap + 1]) * rng.choice([-1, 1], _RANDOM_INPUTS)
    return np.asarray(spread, dtype)


def _subsets(x: Floats, format: Format) -> Iterator[tuple[str, Mask]]:
    """Ever smaller sets of inputs to try if the function raises, each with what it leaves out."""
    yield "", np.ones(x.size, bool)
    yield "NaN", ~np.isnan(x)
    yield "Inf", ~np.isinf(x)
    yield "NaN and Inf", np.isfinite(x)
    in_range = np.abs(x) <= format.max
    if not format.signed:
        in_range &= x > 0
    yield "values out of range", in_range


def _short_arrays(x: Floats, hard: npt.NDArray[np.intp], format: Format) -> npt.NDArray[np.intp]:
    """Indices for short arrays: zeros, NaN and Inf, then a sample, mostly of the range's ends."""
    rng, steps, size = np.random.default_rng(0), ladder(format), np.abs(x[hard])
    special = hard[(size == 0) | ~np.isfinite(size)]
    low = hard[(size >= steps[1] / 4) & (size <= steps[2])]
    high = hard[(size >= format.max) & (size <= steps[-1])]
    ends = [rng.permutation(end)[:_SHORT_CALLS] for end in (low, high)]
    chosen = np.concatenate([special, *ends, rng.permutation(hard)])
    return np.resize(chosen, (_SHORT_CALLS, _SHORT_LENGTH))
