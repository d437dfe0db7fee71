"""Which back end takes an array."""

import functools
import os

from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Backend, Operand
from fp8kit._spec.options import require_choice

forced = os.environ.get("FP8KIT_BACKEND") or None


def backend_for(operand: Operand) -> Backend:
    """The back end for an array's device. Triton can be forced for torch tensors alone."""
    if forced:
        require_choice("FP8KIT_BACKEND", forced, ("native", "portable", "triton"))
        if forced == "portable":
            return _portable()
    library = operand.library
    device = library.device(operand.array)
    if library.name == "torch" and forced != "native":
        if device.startswith("cuda"):  # ROCm's devices have this name too
            return _triton()
        if forced == "triton":
            if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
                raise ValueError("FP8KIT_BACKEND=triton takes CPU tensors with TRITON_INTERPRET=1")
            return _triton()
    if device == "cpu":
        return NATIVE
    if forced == "native":
        raise ValueError(f"FP8KIT_BACKEND=native takes eager arrays on the CPU, not a {device} one")
    return _portable()


def uses_triton(operand: Operand) -> bool:
    """Whether Triton's kernels take an array, without importing them if they do not."""
    return type(backend_for(operand)).__name__ == "Triton"


@functools.cache
def _portable() -> Backend:
    from fp8kit._backends.portable.backend import PORTABLE

    return PORTABLE


@functools.cache
def _triton() -> Backend:
    try:
        from fp8kit._backends.triton.backend import TRITON
    except ModuleNotFoundError as error:
        error.add_note(
            "Tensors on a GPU need Triton: install fp8kit with the extra [gpu], or set "
            "FP8KIT_BACKEND=portable."
        )
        raise
    return TRITON
