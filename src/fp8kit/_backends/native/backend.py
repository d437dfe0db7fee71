"""The `Backend` for arrays on the CPU."""

from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native import product
from fp8kit._backends.native.calls import (
    allocate,
    both_ways,
    convert,
    factor_of,
    plain_cast,
    plain_words,
)
from fp8kit._backends.native.matrices import Matrices, host_floats
from fp8kit._backends.native.search import search
from fp8kit._backends.protocol import (
    NO_RANDOM,
    Array,
    BothWays,
    Operand,
    Parts,
    Prepared,
    Random,
    through_matmul,
)
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Emulation, Summation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.reference import to_float
from fp8kit._spec.scheme import (
    Scheme,
    Shape,
    is_plain,
    plain_scheme,
    scale_type,
    tensor_divisor,
    unpacked_scheme,
)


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
        tensor_scale: Array | None = None,
        importance: Operand | None = None,
        squares: npt.NDArray[np.float64] | None = None,
    ) -> Parts:
        library, shape = x.library, tuple(x.array.shape)
        if scheme.tensor_scale and tensor_scale is None:
            tensor_scale = _filled(x, (), "float32", np.float32(_tensor_scale(x, scheme, cast)))
        factor, verb = factor_of(tensor_scale, library), "quantize_scaled"
        if scale is not None:
            scales = library.host(scale)
        else:
            stored = scale_type(scheme).element
            chosen, scales = allocate(library, geometry.scale_shape(scheme, shape), stored)
            if 0 in shape:
                ones = np.broadcast_to(np.uint8(1), scales.shape)  # the scale of an empty block
                convert("round_scales", ones, "uint8", cast, scales, stored)
            elif scheme.scale_rule == "search":
                search(x, scheme, cast, factor, importance, scales)
            else:
                verb = "quantize"
        data, codes = allocate(library, geometry.stored_shape(scheme, shape), result)
        given = verb, library.host(x.array), x.element, cast
        if scheme.packed and (axis := geometry.packed_axis(scheme)) != -1:
            apart = np.empty(shape, np.uint8)
            convert(
                *given,
                apart,
                result,
                random,
                unpacked_scheme(scheme),
                scales,
                factor=factor,
                squares=squares,
            )
            codes[...] = packing.pack(apart, axis)
        else:
            convert(*given, codes, result, random, scheme, scales, factor=factor, squares=squares)
        scale = library.publish(chosen, x.array) if scale is None else scale
        elements = Operand(library.publish(data, x.array), scheme.format, library)
        return Parts(elements, scale, scheme, tensor_scale)

    def plain(self, x: Parts) -> Parts:
        if x.scheme is None or is_plain(x.scheme):
            return x
        (data, format, library), scale, kind = x.data, x.scale, scale_type(x.scheme)
        if x.scheme.packed:
            codes = packing.unpack(library.host(data), geometry.packed_axis(x.scheme))
            data = _filled(x.data, codes.shape, "uint8", codes)
        if kind.is_narrow:
            factor = np.full(
                (1,) * len(scale.shape), factor_of(x.tensor_scale, library), np.float32
            )
            scheme, source = Scheme(kind.element), Operand(scale, kind.element, library)
            cast = plain_cast(scheme.format)
            scale = _run("dequantize", source, cast, "float32", None, NO_RANDOM, scheme, factor)
        return Parts(Operand(data, format, library), scale, plain_scheme(x.scheme))

    def quantize_both(self, x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
        if 0 in x.array.shape or not (target.rows or target.columns):
            return False
        both_ways(x, cast, random, target)
        return True

    def dequantize(self, x: Parts, result: str, out: Array | None) -> Array:
        assert x.scheme is not None
        if x.scheme.packed and geometry.packed_axis(x.scheme) != -1:
            return self.dequantize(self.plain(x), result, out)
        array, format, library = x.data
        source, scales = library.host(array), plain_words(library.host(x.scale))
        if x.scheme.packed:
            source = np.ascontiguousarray(source)
        made, target = (
            allocate(library, x.shape, result) if out is None else (out, library.host(out))
        )
        given = "dequantize", source, format, plain_cast(x.scheme.format), target, result
        convert(*given, NO_RANDOM, x.scheme, scales, factor=factor_of(x.tensor_scale, library))
        return library.publish(made, array) if out is None else out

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
        a, b = (self.plain(x) if emulation or _is_packed_across_matrices(x) else x for x in (a, b))
        allocated, memory = allocate(library, shape, result)
        target = memory.view(NUMPY.dtype(result))
        sums = target if result == "float32" else np.empty(shape, np.float32)
        if emulation or not a.shape[-1]:
            sums[...] = host_floats(initial) if initial else 0
            initial = None
        if sums.size and a.shape[-1]:
            left, right = Matrices.of(a, rank), Matrices.of(b, rank)
            if len(b.shape) > 1:
                right = right.swapped()
            stack = sums.reshape(*shape[: rank - 2], left.shape[-2], right.shape[-2])
            if emulation:
                product.emulate(left, right, stack, emulation)
            else:
                product.in_float32(left, right, stack, library.multiply)
        for addend in filter(None, (initial, bias)):
            sums += host_floats(addend)
        if sums is not target:
            np.copyto(target, sums, casting="unsafe")
        return library.publish(allocated, a.data.array)

    def prepare(self, b: Parts) -> Prepared:
        from fp8kit._backends.native.prepared import PreparedProduct  # which imports torch

        return PreparedProduct(b, through_matmul(self, b))


def _is_packed_across_matrices(x: Parts) -> bool:
    return bool(x.scheme and x.scheme.packed and geometry.packed_axis(x.scheme) < -2)


def _tensor_scale(x: Operand, scheme: Scheme, cast: Cast) -> float:
    """From the blocks that are finite. Nearly always all are, and one maximum tells."""
    source, nothing, amax = x.library.host(x.array), np.empty(0, np.uint8), np.zeros(1, np.float32)
    for blocks in Scheme(scheme.format), Scheme(scheme.format, scheme.block):
        amax = np.zeros(geometry.scale_shape(blocks, source.shape), np.float32)
        convert("measure", source, x.element, cast, nothing, "uint8", NO_RANDOM, blocks, amax)
        if (amax.view(np.uint32) < 0x7F800000).all():
            break
    # As bits and fractions, so that a thread that flushes subnormals gets the same.
    bits = amax.view(np.uint32)
    top = int(bits.max(initial=0, where=bits < 0x7F800000))
    value = Fraction(
        top if top < 1 << 23 else (top & 0x7FFFFF | 1 << 23) << (top >> 23) - 1, 1 << 149
    )
    return max(to_float(value / Fraction(tensor_divisor(scheme))), 2.0**-126) if top else 1.0


def _filled(like: Operand, shape: Shape, element: str, values: Any) -> Array:
    allocated, memory = allocate(like.library, shape, element)
    memory.view(element)[...] = values
    return like.library.publish(allocated, like.array)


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
