"""Makes the verbs and `ScaledArray` known to torch's tracers and to JAX, once those are in use."""

import sys

from fp8kit._bridges import torch_pickles
from fp8kit._ops import scaled_array


def _register_with_jax() -> None:
    if "jax" in sys.modules and "fp8kit._bridges.jax_tree" not in sys.modules:
        # Under Dynamo, the import would break the guard that the test above has just made.
        torch = sys.modules.get("torch")
        if not (torch and torch.compiler.is_dynamo_compiling()):
            import fp8kit._bridges.jax_tree  # noqa: F401


scaled_array.CREATION_HOOKS.append(_register_with_jax)
torch_pickles.allow_now_or_later()
