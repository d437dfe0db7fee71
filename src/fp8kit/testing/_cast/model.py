"""What a correct cast gives, and the modes that best describe the function under audit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.casts import encode
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS, Overflow, Rounding, make_cast
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit.testing._cast.chance import RepeatedCasts
from fp8kit.testing._cast.subject import Floats, Mask
from fp8kit.testing._cast.trials import Trial


def same(a: Floats, b: Floats) -> Mask:
    """Equality that tells -0 from +0, and takes every NaN for the same."""
    equal: Mask = ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))
    return equal


class IdealCast(NamedTuple):
    """A correct cast with these modes, to compare a function with."""

    format: Format
    rounding: Rounding
    overflow: Overflow
    # In an unsigned format, whether even a negative value that rounds to zero gives NaN.
    refuses_negatives: bool = False

    def expected(self, trial: Trial, x: Floats | None = None) -> Floats:
        """The correct results for `x`, by default the trial's inputs.

        Stochastic rounding has two, and the one nearer to the function's result is taken.
        """
        x = trial.x if x is None else x
        if self.rounding != "stochastic":
            return self._values(trial, x, self.rounding)
        inward = self._values(trial, x, "stochastic")
        up, down = (self._values(trial, x, way) for way in ("toward_positive", "toward_negative"))
        outward = np.where(np.signbit(x), down, up)
        is_nearer = np.abs(outward - trial.actual) < np.abs(inward - trial.actual)
        return np.where(is_nearer | same(outward, trial.actual), outward, inward)

    def fits(self, trial: Trial, x: Floats | None = None) -> Mask:
        """Which of the function's results are correct for `x`, by default the trial's inputs."""
        return same(self.expected(trial, x), trial.actual) & ~trial.no_code

    def _values(self, trial: Trial, x: Floats, rounding: Rounding) -> Floats:
        zeros = np.zeros(x.size, np.uint16) if rounding == "stochastic" else None
        codes = encode(x, self.format, rounding=rounding, overflow=self.overflow, random_bits=zeros)
        values: Floats = self.format.values[codes]
        if self.refuses_negatives:
            values[x < 0] = np.nan
        if trial.result in FLOATS:
            return values.astype(NUMPY.dtype(trial.result)).astype(np.float64)
        return values


def refuses_negatives(trials: Sequence[Trial], format: Format) -> bool:
    """Whether a function gives NaN for every negative value, as ml_dtypes does in e5m3fnu."""
    results = np.concatenate([trial.actual[trial.x < 0] for trial in trials])
    return format.zero and not format.signed and bool(results.size and np.isnan(results).all())


def judged(trial: Trial, format: Format) -> Mask:
    """Which inputs count: not those whose correct result the returned dtype cannot hold."""
    held = make_cast(format, "nearest_even", "nonfinite", _float_result(trial)).max_code
    return ~(np.abs(trial.x) > format._magnitude(held)) | (held == format._max_code)


def _float_result(trial: Trial) -> str:
    return str(trial.result) if trial.result in FLOATS else "float32"


def best_rounding(
    trials: Sequence[Trial], draws: Sequence[RepeatedCasts], format: Format
) -> tuple[Rounding, bool]:
    """The rounding that fits most hard inputs in range, and whether it fits half of them."""
    varies = np.concatenate([each.varies for each in draws])
    stochastic = 4 * varies.sum() > varies.size
    masks = []
    for trial in trials:
        size = np.abs(trial.x) if format.signed else trial.x
        in_range = (size >= format.smallest_subnormal / 4) & (size <= format.max)
        masks.append(trial.hard & in_range & judged(trial, format))
    shares = {
        rounding: _share_right(IdealCast(format, rounding, "saturate"), trials, masks)
        for rounding in ROUNDINGS
        if (rounding == "stochastic") == stochastic
    }
    best = max(shares, key=lambda rounding: shares[rounding])
    return best, shares[best] >= 0.5


def best_overflow(
    trials: Sequence[Trial], rounding: Rounding, format: Format
) -> tuple[Overflow, bool]:
    """The overflow mode that fits most inputs out of range, and whether it fits half of them.

    In an unsigned format, negative inputs only break a tie.
    """
    above, below = [], []
    for trial in trials:
        usable = trial.hard & judged(trial, format)
        above.append(usable & ((np.abs(trial.x) if format.signed else trial.x) > format.max))
        below.append(usable & (trial.x <= 0) & (not format.signed))
    shares = {}
    for overflow in OVERFLOWS if format.nan else OVERFLOWS[1:2]:  # without NaN, all saturate
        model = IdealCast(format, rounding, overflow)
        shares[overflow] = _share_right(model, trials, above), _share_right(model, trials, below)
    best = max(shares, key=lambda overflow: shares[overflow])
    return best, shares[best][0] >= 0.5


def _share_right(model: IdealCast, trials: Sequence[Trial], masks: Sequence[Mask]) -> float:
    right = total = 0
    for trial, mask in zip(trials, masks, strict=True):
        part = trial._replace(
            x=trial.x[mask], actual=trial.actual[mask], no_code=trial.no_code[mask]
        )
        right, total = right + int(model.fits(part).sum()), total + part.x.size
    return right / max(total, 1)
