"""Training in FP8 and FP4 with JAX. The verbs of `fp8kit` itself take JAX arrays too."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as _error:
    _error.add_note("fp8kit.jax needs JAX: install fp8kit with the extra [jax].")
    raise

from fp8kit.jax._dot_general import dot_general
from fp8kit.jax._einsum import einsum

__all__ = ["dot_general", "einsum"]
