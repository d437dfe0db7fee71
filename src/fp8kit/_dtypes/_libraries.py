"""Makes the dtypes known where NumPy and SciPy would take only their own floats.

No function is replaced, and no other type's behaviour changes.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fp8kit._dtypes._scalar import Scalar
from fp8kit._spec.format import Format


class UnnamedCode:
    """What NumPy makes of `"|f1"`, which is all that it can write down of any of our dtypes.

    `as_strided` and `np.load` read that name back. The first restores the dtype itself, and after
    the second the user calls `.view`. NumPy casts no record of two fields to a number, so a code
    is never taken for a value.
    """

    dtype = __numpy_dtype__ = np.dtype([("code", "u1"), ("needs_view", [])])


class _WideningBackend:
    """A backend of `scipy.fft` that widens our arrays, and declines every other call."""

    __ua_domain__ = "numpy.scipy.fft"

    @staticmethod
    def __ua_function__(
        function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not any(map(_is_ours, (*args, *kwargs.values()))):
            return NotImplemented
        return function(*map(_widened, args), **{k: _widened(v) for k, v in kwargs.items()})


def _is_ours(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and _is_ours(x[0])
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and issubclass(dtype.type, Scalar)


def _widened(x: Any) -> Any:
    if not _is_ours(x):
        return x
    x = np.asarray(x)  # a list may have complex numbers too
    return x.astype(np.result_type(x, np.float64))


def prepare() -> None:
    """Register what all of the dtypes share."""
    if np.dtype(UnnamedCode) == UnnamedCode.dtype:  # or NumPy would take codes for pointers
        np.sctypeDict["|f1"] = UnnamedCode  # type: ignore[assignment]
    with contextlib.suppress(Exception):  # the dtypes need no SciPy, so it may be absent or broken
        importlib.import_module("scipy.fft").register_backend(_WideningBackend)


def introduce(dtype: np.dtype[Any], format: Format) -> None:
    """Give a dtype its rows in NumPy's tables of types. They are private, so may be absent."""
    values = format.values[~np.isnan(format.values)]
    rows = (
        ("numpy.linalg._linalg", "_real_types_map", np.float64),  # the type of the results
        ("numpy.ma.core", "min_filler", values.max()),  # what stands in for a masked value
        ("numpy.ma.core", "max_filler", values.min()),
    )
    for module, table, row in rows:
        with contextlib.suppress(ImportError, AttributeError):
            getattr(importlib.import_module(module), table)[dtype.type] = row
