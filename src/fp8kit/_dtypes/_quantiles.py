"""Refuses the quantiles that NumPy gets wrong before version 2.4.

There, `np.quantile(x, 0.99)` first rounds 0.99 to x's dtype, and `np.percentile` does that to the
100 that it divides by. A dtype sees that number being made from one of Python's. A `np.float64` is
cast without Python's help, so that is seen only later, when NumPy checks that it is at least 0.
"""

import sys

import numpy as np

ARE_WRONG = np.lib.NumpyVersion(np.__version__) < "2.4.0"
_FUNCTIONS = "percentile", "quantile", "nanpercentile", "nanquantile"


def refuse() -> None:
    """Raise if the nearest caller outside this package is one of those functions."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame.f_back and frame.f_code.co_name == "_quantile_is_valid":
        frame = frame.f_back
    name = frame.f_code.co_name
    if name in _FUNCTIONS and frame.f_globals.get("__package__") == "numpy.lib":
        raise TypeError(
            f"np.{name} needs NumPy 2.4 for this dtype, since NumPy {np.__version__} would round "
            'its argument to the format: upgrade, or pass x.astype("float32")'
        )
