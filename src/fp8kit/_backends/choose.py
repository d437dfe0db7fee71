"""Which back end takes an array."""

import functools
import os

from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Backend, Operand
from fp8kit._spec.options import require_choice

# For torch tensors. Other arrays are always on the CPU, and take the native back end.
forced = os.environ.get("FP8KIT_BACKEND") or None


def backend_for(operand: Operand) -> Backend:
    """The back end for an array's device."""
    if forced:
        require_choice("FP8KIT_BACKEND", forced, ("native", "triton"))
    library = operand.library
    device = library.device(operand.array)
    if library.name == "torch" and forced != "native":
        if device.startswith("cuda"):  # ROCm's devices have this name too
            return _triton()
        if forced == "triton" and device == "cpu":
            if os.environ.get("TRITON_INTERPRET") != "1":
                raise ValueError("FP8KIT_BACKEND=triton takes CPU tensors with TRITON_INTERPRET=1")
            return _triton()
    if device != "cpu":
        raise ValueError(
            f"fp8kit has no {forced + ' ' if forced else ''}kernels for {library.name} arrays on "
            f"{device}: move the array to the CPU"
        )
    return NATIVE


@functools.cache
def _triton() -> Backend:
    try:
        from fp8kit._backends.triton.backend import TRITON
    except ModuleNotFoundError as error:
        error.add_note("Tensors on a GPU need Triton: install fp8kit with the extra [gpu].")
        raise
    return TRITON
