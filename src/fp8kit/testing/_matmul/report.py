"""`MatmulAudit`: the verdict of `audit_matmul`."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fp8kit.testing._verdict import Verdict


@dataclass(frozen=True, repr=False, eq=False)
class MatmulAudit(Verdict):
    """What `audit_matmul` found. It is true if `ok` is, and `print` gives the whole report.

    Attributes:
        ok: Whether every output is within the bound, and no mistake was found inside it. If
            an accumulator was stated, whether every output is that accumulator's.
        is_float32: Whether the errors are also no larger than those of float32 sums usually are.
            For a long K this is far stricter than the bound.
        causes: The name of each explanation that fits every output; several are alternatives that
            this output cannot tell apart. Empty for a plain float32 product, and if nothing fits.
            An accumulator is named even where it is `ok`. Later releases may add names.
        wrong: Which outputs miss the bound, or differ from the stated accumulator's: a NumPy array
            of bool in the output's shape.
        ratio: The largest error as a multiple of its float32 bound, not counting the output's
            rounding. It is Inf for a wrong NaN or Inf.

    >>> import fp8kit.testing
    >>> fp8kit.testing.audit_matmul([1.0, 2.0], [3.0, 4.0], 11.0)
    <MatmulAudit ok: the output is within the float32 bound>
    """

    __module__ = "fp8kit.testing"

    ok: bool
    is_float32: bool
    causes: tuple[str, ...]
    wrong: npt.NDArray[np.bool_]
    ratio: float
    _lines: tuple[str, ...]
