"""Which back end takes an array."""

from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Backend, Operand


def backend_for(operand: Operand) -> Backend:
    """The back end for an array's device."""
    device = operand.library.device(operand.array)
    if device != "cpu":
        raise ValueError(
            f"fp8kit has no kernels for {operand.library.name} arrays on {device}: "
            "move the array to the CPU"
        )
    return NATIVE
