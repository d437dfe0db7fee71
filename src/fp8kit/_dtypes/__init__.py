"""A NumPy dtype for each format that ml_dtypes lacks, registered on first use.

Pickles name a scalar type as an attribute of this module, so the module and those names must stay.
"""

from fp8kit._dtypes._register import dtype_of
from fp8kit._spec.format import Format

__all__ = ["dtype_of"]


def __getattr__(name: str) -> type:
    try:
        return Format.of(name).dtype.type
    except ValueError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
