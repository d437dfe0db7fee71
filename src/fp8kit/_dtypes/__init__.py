"""A NumPy dtype for each format that ml_dtypes lacks, registered on first use.

Pickles name a scalar type as an attribute of this module, so the module and those names must stay.
"""

import contextlib

from fp8kit._dtypes._register import dtype_of
from fp8kit._spec.format import Format

__all__ = ["dtype_of"]


def __getattr__(name: str) -> type:
    with contextlib.suppress(ValueError):
        if (format := Format.of(name))._key == name:
            return format.dtype.type
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
