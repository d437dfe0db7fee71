"""JAX arrays on the CPU, outside `jit` and the other transformations."""

import math
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NumPy, element_named
from fp8kit._backends.protocol import Array, Operand
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape
from fp8kit._spec.spellings import SPELLINGS

# JAX takes over NumPy memory without a copy only if it is aligned to this many bytes.
_ALIGNMENT = 64


class Jax(NumPy):
    """The `Library` of JAX arrays."""

    name = "JAX"

    def describe(self, array: Any) -> Operand:
        return Operand(array, element_named(array.dtype.name), self)

    def require_memory(self, array: Array) -> None:
        if isinstance(array, jax.core.Tracer):
            raise TypeError("fp8kit takes concrete JAX arrays: call it outside jit, vmap and grad")

    def has_dtype(self, element: Element) -> bool:
        if isinstance(element, str):
            return element != "float64" or jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        # JAX names the 6-bit types, but cannot make arrays of them.
        return element._canonical_name in SPELLINGS["jax"] and element.bits != 6

    def view(self, array: Array, element: Element) -> Array:
        return self.publish(np.asarray(array).view(self.dtype(element)), array)

    def device(self, array: Array) -> str:
        return str(next(iter(array.devices())).platform)

    def allocate(self, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
        dtype = self.dtype(element)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        array = memory[start : start + size].view(dtype).reshape(shape)
        return array, array

    def publish(self, allocated: Array, like: Array) -> Array:
        sharding = like.sharding if like.committed else None
        if allocated.shape != like.shape and isinstance(sharding, jax.sharding.NamedSharding):
            # Scales and products need not divide between devices as their data does.
            sharding = sharding.update(spec=())
        return jax.device_put(allocated, sharding, may_alias=True)

    def fresh_seed(self, like: Array) -> int:
        if isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
            raise ValueError("under jit, a fresh seed would be drawn once for all calls: pass seed")
        return super().fresh_seed(like)

    def claim(self, out: Array, sources: tuple[Operand, ...]) -> None:
        raise TypeError("JAX arrays are immutable, so they take no out")


JAX = Jax()
