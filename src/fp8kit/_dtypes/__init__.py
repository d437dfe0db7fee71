"""A NumPy dtype for each format that ml_dtypes lacks, registered on first use.

Pickles name a scalar type as an attribute of this module, so the module and those names must stay.
"""

import contextlib
from typing import Any

import numpy as np

from fp8kit._spec.format import Format


def _dtype_of(format: Format) -> np.dtype[Any]:
    from fp8kit._dtypes._register import dtype_of  # slow to import, since it needs ml_dtypes

    return dtype_of(format)


Format._make_dtype = _dtype_of


def __getattr__(name: str) -> type:
    with contextlib.suppress(ValueError):
        if (format := Format.of(name))._key == name:
            return format.dtype.type
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
