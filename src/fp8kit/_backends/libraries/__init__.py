"""NumPy, torch and JAX behind one protocol. The last two load with their first array."""

import functools
import importlib
import sys
from typing import Any

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.protocol import Library, Operand


def adopt(array: Any) -> Operand:
    """An array of any library as an operand. Lists and numbers count as NumPy's."""
    kind: type = type(array)
    return _library_of(kind).adopt(array)


@functools.lru_cache(maxsize=64)
def _library_of(kind: type) -> Library:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and issubclass(kind, torch.Tensor):
        name = "torch"
    elif jax and issubclass(kind, jax.Array | jax.core.Tracer):
        name = "jax"
    else:
        return NUMPY
    library: Library = getattr(importlib.import_module(f"{__name__}.{name}"), name.upper())
    return library
