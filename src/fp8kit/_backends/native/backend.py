"""The `Backend` for arrays on the CPU."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native import _core, product
from fp8kit._backends.native.calls import convert, plain_cast, plain_words
from fp8kit._backends.native.matrices import Floats, Matrices
from fp8kit._backends.protocol import NO_RANDOM, Array, BothWays, Library, Operand, Parts, Random
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Emulation, Summation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, scale_type

_HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy


class Native:
    """Allocates results and runs the core on them."""

    wants_k_contiguous = False

    def encode(
        self, x: Operand, cast: Cast, random: Random, result: Element, out: Array | None
    ) -> Array:
        return _run("encode", x, cast, result, out, random)

    def round(
        self, x: Operand, cast: Cast, random: Random, result: str, out: Array | None
    ) -> Array:
        return _run("round", x, cast, result, out, random)

    def decode(self, codes: Operand, format: Format, result: str, out: Array | None) -> Array:
        return _run("decode", codes, plain_cast(format), result, out)

    def round_scales(self, scales: Operand, scheme: Scheme, shape: Shape, like: Operand) -> Array:
        source = np.broadcast_to(scales.library.host(scales.array), shape)
        rounded, target = allocate(like.library, shape, scale_type(scheme).element)
        cast = plain_cast(scheme.format)
        convert("round_scales", source, scales.element, cast, target, scale_type(scheme).element)
        return like.library.publish(rounded, like.array)

    def quantize(
        self,
        x: Operand,
        scheme: Scheme,
        cast: Cast,
        random: Random,
        result: Element,
        scale: Array | None,
    ) -> Parts:
        library = x.library
        if scale is not None:
            verb, scales = "quantize_scaled", library.host(scale)
        else:
            verb, stored = "quantize", scale_type(scheme).element
            chosen, scales = allocate(library, geometry.scale_shape(scheme, x.array.shape), stored)
            if 0 in x.array.shape:
                ones = np.broadcast_to(np.uint8(1), scales.shape)  # the scale of an empty block
                convert("round_scales", ones, "uint8", cast, scales, stored)
        data = _run(verb, x, cast, result, None, random, scheme, scales)
        if scale is None:
            scale = library.publish(chosen, x.array)
        return Parts(Operand(data, scheme.format, library), scale, scheme)

    def quantize_both(self, x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
        return False

    def dequantize(self, x: Parts, result: str, out: Array | None) -> Array:
        assert x.scheme is not None
        cast, scales = plain_cast(x.scheme.format), plain_words(x.data.library.host(x.scale))
        return _run("dequantize", x.data, cast, result, out, NO_RANDOM, x.scheme, scales)

    @np.errstate(all="ignore")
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
        emulation = summation if isinstance(summation, Emulation) else None
        library, rank = a.data.library, max(2, len(a.shape), len(b.shape))
        left, right = Matrices.of(a, rank), Matrices.of(b, rank)
        if len(b.shape) > 1:
            right = right.swapped()
        allocated, memory = allocate(library, shape, result)
        target = memory.view(NUMPY.dtype(result))
        sums = target if result == "float32" else np.empty(shape, np.float32)
        if initial is not None:
            sums[...] = host_floats(initial)
        elif emulation or not a.shape[-1]:
            sums.fill(0)
        if sums.size and a.shape[-1]:
            batch = shape[: rank - 2]
            stack = sums.reshape(*batch, left.data.shape[-2], right.data.shape[-2])
            if emulation:
                product.emulate(left, right, stack, emulation)
            else:
                product.in_float32(left, right, stack, initial is not None, library.multiply)
        if bias is not None:
            sums += host_floats(bias)
        if sums is not target:
            np.copyto(target, sums, casting="unsafe")
        return library.publish(allocated, a.data.array)


def host_floats(x: Operand) -> Floats:
    """A float32 copy of an array on the CPU."""
    shape = tuple(x.array.shape)
    return Matrices.of(Parts(x), len(shape)).widen(np.empty(shape, np.float32))


def allocate(library: Library, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
    """`library.allocate`, on huge pages if large. NumPy asks for those itself; torch does not."""
    allocated, memory = library.allocate(shape, element)
    if memory.nbytes >= _HUGE_PAGES_FROM and library.name == "torch":
        _core.prefer_huge_pages(memory)
    return allocated, memory


def _run(
    verb: str,
    x: Operand,
    cast: Cast,
    result: Element,
    out: Array | None,
    random: Random = NO_RANDOM,
    scheme: Scheme | None = None,
    scales: npt.NDArray[Any] | None = None,
) -> Array:
    """Fill `out`, or a new array, of x's shape."""
    array, element, library = x
    source = library.host(array)
    if out is not None:
        convert(verb, source, element, cast, library.host(out), result, random, scheme, scales)
        return out
    allocated, target = allocate(library, source.shape, result)
    convert(verb, source, element, cast, target, result, random, scheme, scales)
    return library.publish(allocated, array)


NATIVE = Native()
