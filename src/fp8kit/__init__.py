"""Exact, fast conversions and scaling for 8-bit floats of every kind."""

import importlib as _importlib
import typing as _typing

from fp8kit import _dtypes  # noqa: F401  # it plugs itself into `Format.dtype`
from fp8kit._backends.native.runtime import get_num_threads, set_num_threads
from fp8kit._bridges.verbs import cast, decode, dequantize, encode, matmul, quantize, round
from fp8kit._ops.config import get_include, show_config
from fp8kit._ops.layouts import pack, swizzle, unpack, unswizzle
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.accumulator import Accumulator
from fp8kit._spec.format import Format, formats
from fp8kit._spec.recipe import Recipe
from fp8kit._spec.scheme import Scheme
from fp8kit._version import __version__

__all__ = [
    "Accumulator",
    "Format",
    "Recipe",
    "ScaledArray",
    "Scheme",
    "__version__",
    "cast",
    "decode",
    "dequantize",
    "encode",
    "formats",
    "get_include",
    "get_num_threads",
    "matmul",
    "pack",
    "quantize",
    "round",
    "set_num_threads",
    "show_config",
    "swizzle",
    "unpack",
    "unswizzle",
]

if _typing.TYPE_CHECKING:
    from fp8kit import checkpoint as checkpoint
    from fp8kit import compilers as compilers
    from fp8kit import jax as jax
    from fp8kit import testing as testing
    from fp8kit import torch as torch
else:

    def __getattr__(name: str) -> object:
        """Subpackages load on first use, which keeps `import fp8kit` quick."""
        if name in ("checkpoint", "compilers", "jax", "testing", "torch"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
