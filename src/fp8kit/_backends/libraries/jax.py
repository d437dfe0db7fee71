"""JAX arrays and tracers."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.extend.core import get_opaque_trace_state

from fp8kit._backends.libraries.numpy import NumPy, element_named
from fp8kit._backends.protocol import TRACED, Array, Gradient, Operand, Room
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape
from fp8kit._spec.spellings import SPELLINGS

# JAX takes over NumPy memory without a copy only if it is aligned to this many bytes.
_ALIGNMENT = 64


with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attach(verb: str, gradient: Gradient, result: Any, inputs: list[Array]) -> Any:
    """Gives a derivative to a result that was computed from its inputs' bits."""
    return result


@_attach.defjvp
def _(verb: str, gradient: Gradient, primals: Any, tangents: Any) -> tuple[Array, Array]:
    if gradient == "undefined":
        raise TypeError(
            f"fp8kit.{verb} has no gradient: use fp8kit.round, whose gradient is 1, or stop the "
            "gradient before it: x + stop_gradient(dequantize(quantize(stop_gradient(x))) - x)"
        )
    result = _attach(verb, gradient, *primals)
    return result, tangents[1][0].astype(result.dtype)


class Jax(NumPy):
    """The `Library` of JAX arrays."""

    name = "JAX"
    functions: ModuleType = jnp

    def describe(self, array: Any) -> Operand:
        return Operand(array, element_named(array.dtype.name), self)

    def has_dtype(self, element: Element) -> bool:
        if isinstance(element, str):
            return element != "float64" or jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        # JAX names the 6-bit types, but cannot make arrays of them.
        return element._canonical_name in SPELLINGS["jax"] and element.bits != 6

    def view(self, array: Array, element: Element) -> Array:
        if (dtype := self.dtype(element)) == array.dtype:
            return array
        if self.device(array) == "cpu":
            return self.publish(np.asarray(array).view(dtype), array)
        # XLA packs 4-bit types, so their bits pass through an integer of that width.
        if jnp.float4_e2m1fn in (array.dtype, dtype):
            if array.dtype == jnp.uint8:
                return jax.lax.bitcast_convert_type(array.astype(jnp.uint4), dtype)
            return jax.lax.bitcast_convert_type(array, jnp.uint4).astype(dtype)
        return jax.lax.bitcast_convert_type(array, dtype)

    def contiguous(self, array: Array) -> Array:
        return array

    def device(self, array: Array) -> str:
        # Inside a transformation a constant is traced too, since its seed or its scale may be.
        if get_opaque_trace_state() != _EAGER or isinstance(array, jax.core.Tracer):
            return TRACED
        return str(next(iter(array.devices())).platform)

    def move(self, array: Array, device: Any) -> Array:
        return jax.device_put(array, jax.devices(device)[0] if isinstance(device, str) else device)

    def allocate(self, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
        dtype = self.dtype(element)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        array = memory[start : start + size].view(dtype).reshape(shape)
        return array, array

    def small_results(self, like: Any, element: Element) -> Room | None:
        return None

    def publish(self, allocated: Array, like: Array) -> Array:
        sharding = like.sharding if like.committed else None
        if allocated.shape != like.shape and isinstance(sharding, jax.sharding.NamedSharding):
            # Scales and products need not divide between devices as their data does.
            sharding = sharding.update(spec=())
        return jax.device_put(allocated, sharding, may_alias=True)

    def dot(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)

    def fresh_seed(self, like: Array) -> int:
        if self.device(like) == TRACED:
            raise ValueError("a fresh seed would be drawn once for all calls of a trace: pass seed")
        return super().fresh_seed(like)

    def held_seed(self, seed: Any, like: Array) -> int | Array | None:
        """The seed as an int, or as the low and high words of one."""
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(seed))
        if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)[..., ::-1]  # so that `key(n)` is the seed n
        if not (traced or np.ndim(seed)):
            return None
        words = jnp.asarray(seed, jnp.uint32 if isinstance(seed, tuple) else None)
        if words.shape == () and jnp.issubdtype(words.dtype, jnp.integer):
            high = words >> 32 if words.dtype.itemsize == 8 else jnp.zeros_like(words)
            words = jnp.stack([words, high]).astype(jnp.uint32)
        if words.shape != (2,) or words.dtype != jnp.uint32:
            raise TypeError(
                "seed must be an integer, a (low, high) pair of uint32 or a key of two words; got "
                f"{words.dtype} of shape {words.shape}"
            )
        return words if self.device(like) == TRACED else int(words[0]) | int(words[1]) << 32

    def differentiable(
        self, verb: str, gradient: Gradient, compute: Callable[[], Any], *inputs: Array
    ) -> Any:
        tracers = [each for each in inputs if isinstance(each, jax.core.Tracer)]
        return _attach(verb, gradient, compute(), tracers) if tracers else compute()

    def claim(self, out: Array, sources: tuple[Operand, ...]) -> None:
        raise TypeError("JAX arrays are immutable, so they take no out")


JAX = Jax()
