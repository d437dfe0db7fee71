"""How a function chooses its tensor scale, and whether that suits the tensor."""

from collections.abc import Iterator, Sequence

import numpy as np

from fp8kit.testing._quantize.matrices import TOP_SCALE, Matrices
from fp8kit.testing._quantize.reading import Quantized
from fp8kit.testing._quantize.report import QuantizeExample

_SLACK = 1 + 2.0**-6  # a tensor scale may have been rounded to bfloat16
_MOST_HEADROOM = 16  # more than this takes a quarter of the block scales' range


def is_fixed(trials: Sequence[Quantized]) -> bool:
    """Whether the tensor scale is one positive number in all trials, as a calibrated one is."""
    return 0 < trials[0].tensor_scale < np.inf and len({t.tensor_scale for t in trials}) == 1


def rule(trials: Sequence[Quantized]) -> str:
    """The rule, in words."""
    divisors = [np.abs(trial.x).max() / np.float64(trial.tensor_scale) for trial in trials]
    if is_fixed(trials):
        return f"always {trials[0].tensor_scale:g}"
    if np.allclose(divisors, divisors[0], rtol=1e-2, atol=0):
        return f"the tensor's amax / {divisors[0]:.4g}"
    return "no fixed share of the tensor's amax"


def misfits(trials: Sequence[Quantized], matrices: Matrices) -> Iterator[QuantizeExample]:
    """The largest element of each tensor whose scale clips it, or is far larger than it needs."""
    for trial in trials:
        at = np.unravel_index(np.abs(trial.x).argmax(), trial.x.shape)
        x, whole = float(trial.x[at]), trial.tensor_scale
        limit = matrices.scheme.format.max * TOP_SCALE * whole
        if abs(x) > limit * _SLACK:
            outcome = f"holds at most {limit:g}"
        elif limit > _MOST_HEADROOM * abs(x) and not is_fixed(trials):
            outcome = f"is {limit / abs(x):.3g} times too large, so that small blocks are lost"
        else:
            continue
        place = ", ".join(map(str, at))
        remark = f"a tensor with {x:g} at [{place}] gets {whole:g}, which {outcome}"
        scale = float(trial.scales[matrices.owner[at]])
        yield QuantizeExample(abs(x), scale, x, float(trial.values[at]), remark)
