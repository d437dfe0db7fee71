"""Rounding with error feedback, one panel of columns at a time. See `csrc/kernels/table.hpp`."""

from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._spec.format import Format

Floats: TypeAlias = npt.NDArray[np.float32]

COLUMNS = 128  # in a panel
LONGEST_SEARCHED_BLOCK = 32


class ScaleChoice(NamedTuple):
    """The scales among which each block of a row chooses.

    Attributes:
        scales: All that there are, rising.
        below: How many are tried below the first that clips nothing.
        tried: How many are tried in all, at most 16.
    """

    scales: Floats
    block: int
    below: int
    tried: int


def round_panel(
    format: Format,
    weights: Floats,
    targets: Floats,
    scales: Floats,
    column_feedback: Floats,
    column_costs: Floats,
    row_feedback: Floats,
    choice: ScaleChoice | None,
) -> Floats:
    """The elements of a panel, (rows, `COLUMNS`). `targets` are overwritten.

    `row_feedback` has a square matrix for each group of rows. With a `choice`, `scales` are filled.
    """
    elements = np.empty_like(weights)
    arrays = targets, scales, elements, weights, column_feedback, column_costs, row_feedback
    chosen = choice or (None, 0, 0, 0)
    packed, rows = settings.pack_format(format), row_feedback.shape[-1]
    _core.round_with_feedback(runtime.isa, runtime.threads, packed, rows, *arrays, chosen)
    return elements
