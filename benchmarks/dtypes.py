"""Our NumPy dtypes beside ml_dtypes' e4m3fn: `python benchmarks/dtypes.py`.

Figures are billions of elements a second.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

import fp8kit as fp8

from rows import Row

SIZE = 1 << 22
DTYPES = {"fp8kit": fp8.Format(4, 3, bias=9).dtype, "ml_dtypes": fp8.Format.of("e4m3fn").dtype}
X = np.random.default_rng(0).standard_normal((2, SIZE), np.float32)


def work(dtype: np.dtype) -> dict[str, Callable[[], object]]:
    a, b = X.astype(dtype)
    return {
        "`astype` from float32": partial(X[0].astype, dtype),
        "`astype` to float32": partial(a.astype, np.float32),
    } | {f"`{f.__name__}`": partial(f, a, b) for f in (np.add, np.multiply, np.divide)}


if __name__ == "__main__":
    fp8.show_config()
    np.seterr(all="ignore")
    print("\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
    calls = {name: work(dtype) for name, dtype in DTYPES.items()}
    for title in calls["fp8kit"]:
        row = Row(title, SIZE, {name: calls[name][title] for name in calls}, [("ml_dtypes",)])
        row.measure()
        print(row.markdown(), flush=True)
