"""NumPy arrays, with ml_dtypes' types or as raw words."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.protocol import SMALL, Array, Gradient, Memory, Operand, Room
from fp8kit._spec.catalogue import ML_DTYPES
from fp8kit._spec.elements import WIDE, Element, element_of, size_of
from fp8kit._spec.scheme import Shape


def element_named(name: str) -> Element:
    """What an array holds, from the name of its dtype."""
    if name not in WIDE and name not in ML_DTYPES:
        hint = " (as NumPy makes of None, Fractions or huge integers)" if name == "object" else ""
        raise TypeError(
            f"cannot convert an array of {name}{hint}: it must hold float64, float32, float16, "
            "bfloat16, integers of 8 to 64 bits, bool or one of the formats"
        )
    return element_of(name)


@functools.lru_cache(maxsize=128)
def _element_in(dtype: np.dtype[Any]) -> Element:
    return getattr(dtype.type, "_format", None) or element_named(dtype.name)


@functools.cache
def _wide_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # slow to import, so only when it is needed

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(name)


class NumPy:
    """The `Library` of NumPy arrays."""

    name = "NumPy"
    functions: ModuleType = np

    def dtype(self, element: Element) -> np.dtype[Any]:
        """How arrays of this library store a type."""
        return _wide_dtype(element) if isinstance(element, str) else element.dtype

    def describe(self, array: Any) -> Operand:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ndarray) and isinstance(array, np.ma.MaskedArray):
                raise TypeError("a masked array would lose its mask: pass x.filled(value)")
            array = np.asarray(array)
        return Operand(array, _element_in(array.dtype), self)

    def require_memory(self, array: Array) -> None:
        pass

    def has_dtype(self, element: Element) -> bool:
        return True

    def view(self, array: Array, element: Element) -> Array:
        return array.view(self.dtype(element))

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def contiguous(self, array: Array) -> Array:
        return np.asarray(array, order="C")

    def device(self, array: Array) -> str:
        return "cpu"

    def move(self, array: Array, device: Any) -> Array:
        if device != "cpu":
            raise ValueError(f"NumPy arrays live on the CPU alone; got {device!r}")
        return array

    def host(self, array: Array) -> npt.NDArray[Any]:
        return np.asarray(array)

    def memory(self, array: Array) -> Memory:
        return self.host(array)

    def allocate(self, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
        array = np.empty(shape, self.dtype(element))
        return array, array

    def small_results(self, like: Any, element: Element) -> Room | None:
        dtype, empty = self.dtype(element), np.empty

        def room(array: Array) -> tuple[Array, Memory, Memory] | None:
            if array.size > SMALL:
                return None
            return (result := empty(array.shape, dtype)), array, result

        return room if type(like) is np.ndarray and like.dtype.isnative else None

    def publish(self, allocated: Array, like: Array) -> Array:
        return allocated

    def claim(self, out: Array, sources: tuple[Operand, ...]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array; got {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        if not (out.flags.c_contiguous and out.dtype.isnative):
            raise ValueError("out must be C-contiguous, in this machine's byte order")
        if any(np.shares_memory(out, source.library.host(source.array)) for source in sources):
            raise ValueError("out overlaps an input")

    def multiply(self, a: npt.NDArray[Any], b: npt.NDArray[Any], out: npt.NDArray[Any]) -> None:
        np.matmul(a, b, out=out)

    def dot(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.matmul(a, b)

    def fresh_seed(self, like: Array) -> int:
        return int.from_bytes(os.urandom(8))

    def held_seed(self, seed: Any, like: Array) -> int | Array | None:
        return None

    def differentiable(
        self, verb: str, gradient: Gradient, compute: Callable[[], Any], *inputs: Array
    ) -> Any:
        return compute()


class RawWords(NumPy):
    """Every type as unsigned words of its size, so that streaming a file needs no ml_dtypes."""

    def dtype(self, element: Element) -> np.dtype[Any]:
        return np.dtype(f"u{size_of(element)}")


NUMPY = NumPy()
RAW_WORDS = RawWords()
