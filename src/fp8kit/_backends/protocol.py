"""What the verbs ask of an array library and of a back end."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy.typing as npt

from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Summation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape

# A NumPy, torch or JAX array.
Array: TypeAlias = Any

# What the native core reads: a NumPy array, or an address, item size, shape and strides in items.
Memory: TypeAlias = npt.NDArray[Any] | tuple[int, int, Shape, Shape]

# For an array, a new result of its shape, and the memory of both. It is None for an array that is
# not on the CPU, not ordinary, or larger than `SMALL`, from which on threads and huge pages pay.
Room: TypeAlias = Callable[[Array], tuple[Array, Memory, Memory] | None]
SMALL = 1 << 16

# The device of an array whose program is being recorded, and may run anywhere.
TRACED = "traced"

# What differentiating a verb does: pass the gradient on unchanged, or raise.
Gradient = Literal["identity", "undefined"]


class Operand(NamedTuple):
    """An array, with what it holds and the library that it belongs to."""

    array: Array
    element: Element
    library: Library


class Random(NamedTuple):
    """Where stochastic rounding gets its bits: `bits` if there are any, or else the generator."""

    seed: int | Array = 0
    offset: int = 0
    bits: Operand | None = None


NO_RANDOM = Random()


class Parts(NamedTuple):
    """A scaled array as it travels between layers. A new part is a new field with a default.

    Attributes:
        data: The elements. Under a scheme, `data.element` is its format, even for uint8 codes.
        scale: One for each block, in data's library. None for an unscaled operand of a product.
        scheme: None where `scale` is.
        tensor_scale: A float32 without axes, if the scheme has one.
    """

    data: Operand
    scale: Array = None
    scheme: Scheme | None = None
    tensor_scale: Array = None

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The data, the scales, and the tensor scale if there is one."""
        return (
            self.data.array,
            self.scale,
            *([] if self.tensor_scale is None else [self.tensor_scale]),
        )

    @property
    def shape(self) -> Shape:
        """That of the elements, which packed data holds two to a byte."""
        shape = self.data.array.shape
        return geometry.element_shape(self.scheme, shape) if self.scheme else tuple(shape)

    @property
    def block(self) -> Shape:
        """The size of a block along each axis. Without scales, the array is one block."""
        return geometry.block_shape(self.scheme, self.shape) if self.scheme else self.shape


class Delay(NamedTuple):
    """What delayed scaling takes a matrix's scale from. Both arrays hold one float32.

    Attributes:
        peak: The largest amax of earlier steps. If it is 0, the matrix's own amax stands in.
        is_filled: True only if the peak is known not to be 0.
        amax: Receives the matrix's own amax. If that is Inf or NaN, the scale is NaN.
    """

    peak: Array
    is_filled: bool
    amax: Array


class BothWays(NamedTuple):
    """Room for a matrix that enters two products, each of which sums over one of its axes.

    Attributes:
        rows: Quantized by `scheme`, with C-ordered data. None if it is not wanted.
        columns: Likewise, by that scheme with its block transposed. It has the matrix's shape too,
            in Fortran order if the back end `wants_k_contiguous`.
    """

    scheme: Scheme
    rows: Parts | None
    columns: Parts | None
    delay: Delay | None = None


# Gives `a @ b + bias` for a fixed b, as `(a, bias, result)`. See `Backend.prepare`.
Prepared: TypeAlias = Callable[[Parts, Operand | None, str], Array]


class Library(Protocol):
    """One kind of array."""

    name: str
    functions: ModuleType  # such as `stack`, which the libraries spell alike

    def describe(self, array: Any) -> Operand:
        """Find what an array holds, or raise if no verb can take it."""

    def require_memory(self, array: Array) -> None:
        """Raise unless a back end can read the array."""

    def has_dtype(self, element: Element) -> bool:
        """Whether its arrays can hold this type."""

    def view(self, array: Array, element: Element) -> Array:
        """The same bytes as another type of the same size."""

    def permute(self, array: Array, axes: Shape) -> Array:
        """The same elements with the axes in another order."""

    def contiguous(self, array: Array) -> Array:
        """The array, or a copy if it is not C-ordered."""

    def device(self, array: Array) -> str:
        """Where an array is, such as "cpu" or "cuda:0", or else `TRACED`."""

    def move(self, array: Array, device: Any) -> Array:
        """The array on another device."""

    def host(self, array: Array) -> npt.NDArray[Any]:
        """A NumPy view of an array on the CPU. Only its item size and byte order are meaningful."""

    def memory(self, array: Array) -> Memory:
        """The quickest way to show the native core an array on the CPU, while that array lives."""

    def allocate(self, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
        """Uninitialised C-ordered memory on the CPU, for `publish`, and its `host` view."""

    def small_results(self, like: Any, element: Element) -> Room | None:
        """The quickest way to results for arrays of like's class and dtype, if there is one."""

    def publish(self, allocated: Array, like: Array) -> Array:
        """Turn filled memory from `allocate` into a result, placed and sharded as `like` is."""

    def claim(self, out: Array, sources: tuple[Operand, ...]) -> None:
        """Raise unless `out` is contiguous, writable and apart from the sources."""

    def multiply(self, a: npt.NDArray[Any], b: npt.NDArray[Any], out: npt.NDArray[Any]) -> None:
        """`np.matmul` in full float32, by this library's BLAS, so its thread count applies."""

    def dot(self, a: Array, b: Array) -> Array:
        """`matmul` of float32 arrays on their device, in full float32 whatever has been set."""

    def fresh_seed(self, like: Array) -> int | Array:
        """A seed for a call that was given none."""

    def held_seed(self, seed: Any, like: Array) -> int | Array | None:
        """Convert a seed that is one of this library's arrays for a back end; else None."""

    def differentiable(
        self, verb: str, gradient: Gradient, compute: Callable[[], Any], *inputs: Array
    ) -> Any:
        """Call `compute`, and tell the library's autograd how its result depends on the inputs."""


class Backend(Protocol):
    """One place where conversions run. Arguments have been checked, except for their values.

    Results are C-ordered arrays of the first operand's library, and hold the type `result`.
    """

    # Whether its products copy an operand whose neighbours in memory do not lie along K.
    wants_k_contiguous: bool

    def encode(
        self, x: Operand, cast: Cast, random: Random, result: Element, out: Array | None
    ) -> Array:
        """The codes of x's values, rounded as `cast` says."""

    def round(
        self, x: Operand, cast: Cast, random: Random, result: str, out: Array | None
    ) -> Array:
        """The values of the codes that `encode` would give."""

    def decode(self, codes: Operand, format: Format, result: str, out: Array | None) -> Array:
        """The values that codes stand for in a format."""

    def round_scales(self, scales: Operand, scheme: Scheme, shape: Shape, like: Operand) -> Array:
        """Broadcast given scales to `shape`, rounded up to the scheme's type, on like's device."""

    def quantize(
        self,
        x: Operand,
        scheme: Scheme,
        cast: Cast,
        random: Random,
        result: Element,
        scale: Array | None,
        tensor_scale: Array | None = None,
        importance: Operand | None = None,
    ) -> Parts:
        """Codes, stored as `result`, and scales. Those from `round_scales` are used as they are."""

    def plain(self, x: Parts) -> Parts:
        """The same values under the `plain_scheme`. It is x itself if that is plain already."""

    def quantize_both(self, x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
        """Fill `target` while reading x as seldom as can be, or return False and do nothing.

        The bytes are those of `quantize`, except for the codes of a block whose scale is NaN.
        """

    def dequantize(self, x: Parts, result: str, out: Array | None) -> Array:
        """Each element times its block's scale. `x` must have a scheme."""

    def matmul(
        self,
        a: Parts,
        b: Parts,
        shape: Shape,
        summation: Summation,
        initial: Operand | None,
        bias: Operand | None,
        result: str,
    ) -> Array:
        """A product of this shape. Where there are no tensor cores, native sums are float32."""

    def prepare(self, b: Parts) -> Prepared:
        """The "native" product by one matrix of torch, with all that b decides done beforehand.

        It reads b's memory at each call. Its other arguments are tensors on the same device.
        """


def through_matmul(backend: Backend, b: Parts) -> Prepared:
    """`Backend.prepare` for a back end that has nothing to do beforehand."""
    columns = b.shape[1]
    return lambda a, bias, result: backend.matmul(
        a, b, (*a.shape[:-1], columns), "native", None, bias, result
    )
