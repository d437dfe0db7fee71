"""NumPy, torch and JAX behind one protocol. The last two load with their first array."""

import sys
from typing import Any

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.protocol import Library, Operand
from fp8kit._spec.cache import cached


def adopt(array: Any) -> Operand:
    """An array of any library as an operand. Lists and numbers count as NumPy's."""
    library = _library_of(type(array))
    library.require_memory(array)
    return library.describe(array)


def describe(array: Any) -> Operand:
    """As `adopt`, for work that reads no values, and so takes the arrays of a tracer too."""
    return _library_of(type(array)).describe(array)


@cached
def _library_of(kind: type) -> Library:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and issubclass(kind, torch.Tensor):
        from fp8kit._backends.libraries.torch import TORCH

        return TORCH
    if jax and issubclass(kind, jax.Array | jax.core.Tracer):
        from fp8kit._backends.libraries.jax import JAX

        return JAX
    return NUMPY
