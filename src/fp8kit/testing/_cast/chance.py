"""Whether a function rounds stochastically, and whether it does so fairly."""

from typing import NamedTuple

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._spec.hard_inputs import ladder
from fp8kit.testing._cast.subject import AuditedCast, Floats, Mask

_DRAWS = 4096
# Where inputs lie between two neighbouring values. Six random bits suffice to be fair at each.
_POSITIONS = np.array([1, 16, 32, 48, 63]) / 64
# The most bias that passes, in standard deviations. A fair function fails one audit in a million.
_BIAS_LIMIT = 6.5


class RepeatedCasts(NamedTuple):
    """The outcome of many casts of each of a few inputs."""

    source: str
    x: Floats
    mean: Floats
    varies: Mask
    biased: Mask


def repeat_casts(subject: AuditedCast, source: str) -> RepeatedCasts:
    """Try inputs in the lowest gaps, in the highest, and around the smallest normal and 1."""
    format, dtype = subject.format, NUMPY.dtype(source)
    steps = ladder(format)[0 if format.zero else 1 : -2]
    marks = np.searchsorted(steps, [format.smallest_normal, 1.0])
    gaps = np.unique(np.clip([0, 1, marks[0] - 1, *marks, steps.size], 0, max(steps.size - 2, 0)))
    low, high = (np.repeat(steps[at], _POSITIONS.size) for at in (gaps, (gaps + 1) % steps.size))
    x = (low + (high - low) * np.tile(_POSITIONS, gaps.size)).astype(dtype).astype(np.float64)
    held = (low.astype(dtype).astype(np.float64) == low) & np.isfinite(high.astype(dtype))
    x, low, high = (each[held & (low < x) & (x < high)] for each in (x, low, high))
    if format.signed:
        x, low, high = (np.concatenate([each, -each]) for each in (x, low, high))
    if not x.size:  # the type has nothing between these values of the format
        return RepeatedCasts(source, x, x, np.zeros(0, bool), np.zeros(0, bool))

    results = subject.call_shuffled(np.tile(x, _DRAWS).astype(dtype)).values.reshape(_DRAWS, -1)
    up, down = (results == high).mean(axis=0), (results == low).mean(axis=0)
    chance = (x - low) / (high - low)
    biased = np.abs(up - chance) > _BIAS_LIMIT * np.sqrt(chance * (1 - chance) / _DRAWS)
    # A result that is neither neighbour is reported as another kind of fault, not as bias.
    return RepeatedCasts(
        source, x, results.mean(axis=0), np.minimum(up, down) > 0.005, biased & (up + down == 1)
    )
