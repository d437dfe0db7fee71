"""Whether a function rounds stochastically, and whether it does so fairly."""

from typing import NamedTuple

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._spec.hard_inputs import ladder
from fp8kit.testing._cast.subject import Floats, Mask, Subject

_DRAWS = 4096
# Where in a gap the inputs lie. A generator of six bits is fair at them all.
_POSITIONS = np.array([1, 16, 32, 48, 63]) / 64
# In standard deviations. A fair function passes all but about one audit in a million.
_LIMIT = 6.5


class Draws(NamedTuple):
    """The outcome of many casts of each of a few inputs."""

    source: str
    x: Floats
    mean: Floats
    varies: Mask
    biased: Mask


def draws_of(subject: Subject, source: str) -> Draws:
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
        return Draws(source, x, x, np.zeros(0, bool), np.zeros(0, bool))

    results = subject.call_shuffled(np.tile(x, _DRAWS).astype(dtype)).values.reshape(_DRAWS, -1)
    up, down = (results == high).mean(axis=0), (results == low).mean(axis=0)
    chance = (x - low) / (high - low)
    biased = np.abs(up - chance) > _LIMIT * np.sqrt(chance * (1 - chance) / _DRAWS)
    # A result that is neither neighbour is another fault.
    return Draws(
        source, x, results.mean(axis=0), np.minimum(up, down) > 0.005, biased & (up + down == 1)
    )
