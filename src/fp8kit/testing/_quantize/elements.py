"""How a function rounds its elements, under the scales that it chose itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._ops.casts import round
from fp8kit._spec.cast import DETERMINISTIC, Rounding
from fp8kit._spec.format import Format
from fp8kit.testing._quantize.matrices import Floats, Matrices
from fp8kit.testing._quantize.reading import Quantized
from fp8kit.testing._quantize.report import QuantizeExample

Mask = npt.NDArray[np.bool_]

_SLACK = 2.0**-21  # of a quotient that takes a few float32 operations, unless they are exact
_BIAS_BINS = 4  # of the position between two neighbours


class Elements(NamedTuple):
    """The elements of every block that has a usable scale, as flat arrays."""

    format: Format
    x: Floats
    actual: Floats
    multiplier: Floats
    amax: Floats
    scale: Floats

    @staticmethod
    def of(trials: Sequence[Quantized], matrices: Matrices) -> "Elements":
        parts = []
        for trial in trials:
            amax = matrices.per_block(np.maximum, np.abs(trial.x))[matrices.owner]
            scale = trial.scales[matrices.owner]
            multiplier = scale * trial.tensor_scale
            usable = np.isfinite(multiplier) & (multiplier > 0)
            parts.append(np.stack([trial.x, trial.elements, multiplier, amax, scale])[:, usable])
        return Elements(matrices.scheme.format, *np.concatenate(parts, axis=1))

    @property
    def quotient(self) -> Floats:
        return self.x / self.multiplier

    def rounded(self, rounding: Rounding, side: int = 0) -> Floats:
        """The quotients, moved by their slack to one `side` first."""
        slack = side * _SLACK * (np.frexp(self.multiplier)[0] != 0.5)
        moved = self.quotient + np.abs(self.quotient) * slack
        return np.asarray(round(moved, self.format, rounding=rounding, overflow="saturate"))

    def misfits(self, rounding: Rounding) -> Mask:
        is_random = rounding == "stochastic"
        low = self.rounded("toward_negative" if is_random else rounding, -1)
        high = self.rounded("toward_positive" if is_random else rounding, 1)
        return ~((low <= self.actual) & (self.actual <= high))


def best_rounding(elements: Elements) -> tuple[Rounding, bool]:
    """The rounding that fits most elements, and whether it fits three quarters of them.

    Rounding is stochastic if quotients in the same place between their neighbours go both ways.
    """
    position, goes_up = _positions(elements)
    is_mixed = [
        0.05 < goes_up[chosen].mean() < 0.95
        for centre in (0.3, 0.7)
        if (chosen := (np.abs(position - centre) < 0.1) & (elements.x > 0)).any()
    ]
    odd_share = elements.misfits("to_odd").mean()  # which also goes both ways
    choices: Sequence[Rounding] = (
        ["stochastic"] if is_mixed and all(is_mixed) and odd_share > 0.1 else DETERMINISTIC
    )
    shares = {rounding: elements.misfits(rounding).mean() for rounding in choices}
    best = min(shares, key=lambda rounding: shares[rounding])
    return best, bool(shares[best] <= 0.25)


def faults_of(elements: Elements, rounding: Rounding) -> Iterator[tuple[str, QuantizeExample]]:
    """Each kind of wrong element, with the example of least magnitude."""
    format, actual, size = elements.format, elements.actual, np.abs(elements.quotient)
    low, high = (elements.rounded(way) for way in ("toward_negative", "toward_positive"))
    expected = elements.rounded("nearest_even" if rounding == "stochastic" else rounding)
    is_neighbour, wrong = (actual == low) | (actual == high), elements.misfits(rounding)
    is_flushed = (size < format.smallest_normal) & (actual == 0)
    kinds = {
        "no saturation": size > format.max,
        "flushed subnormal": is_flushed & (wrong & is_flushed & ~is_neighbour).any(),
        "wrong tie": is_neighbour & (2 * elements.quotient == low + high),
        "wrong rounding": is_neighbour,
        "wrong value": wrong,
    }
    for name, kind in kinds.items():
        if (hits := np.flatnonzero(wrong & kind)).size:
            at = hits[np.abs(elements.x[hits]).argmin()]
            remark = f"the quotient {elements.quotient[at]:.9g} gives {actual[at]:g}"
            remark += f", not {expected[at]:g}"
            yield name, _example(elements, at, remark)
        wrong = wrong & ~kind
    if rounding == "stochastic":
        yield from _bias(elements)


def _positions(elements: Elements) -> tuple[Floats, Mask]:
    """Where each quotient lies between two magnitudes, and whether it took the larger."""
    low, high = np.sort(
        np.abs([elements.rounded(way) for way in ("toward_negative", "toward_positive")]), 0
    )
    return (np.abs(elements.quotient) - low) / (high - low), np.abs(elements.actual) >= high


def _bias(elements: Elements) -> Iterator[tuple[str, QuantizeExample]]:
    position, goes_up = _positions(elements)
    for part in range(_BIAS_BINS):
        chosen = np.flatnonzero(np.floor(position * _BIAS_BINS) == part)
        share, fair = goes_up[chosen].sum(), position[chosen].sum()
        if abs(share - fair) > 6 * np.sqrt(chosen.size) / 2:  # at least six sigma
            remark = f"{share / chosen.size:.1%} of such values round outward"
            remark += f", not {fair / chosen.size:.1%}"
            yield "biased", _example(elements, chosen[np.abs(elements.x[chosen]).argmin()], remark)
            return


def _example(elements: Elements, at: np.intp, remark: str) -> QuantizeExample:
    value = elements.actual[at] * elements.multiplier[at]
    amax, scale, x = (float(each[at]) for each in (elements.amax, elements.scale, elements.x))
    return QuantizeExample(amax, scale, x, float(value), remark)
