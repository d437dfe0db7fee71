"""The `Backend` for arrays on the CPU."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.protocol import Array, Operand, Random
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape

_NO_RANDOM = Random()


class Native:
    """Allocates results, runs the core on them, and words what it found."""

    def encode(
        self, x: Operand, cast: Cast, random: Random, result: Element, out: Array | None
    ) -> Array:
        return _run("encode", x, cast, result, out, random)

    def round(
        self, x: Operand, cast: Cast, random: Random, result: str, out: Array | None
    ) -> Array:
        return _run("round", x, cast, result, out, random)

    def decode(self, codes: Operand, format: Format, result: str, out: Array | None) -> Array:
        return _run("decode", codes, _plain(format), result, out)

    def round_scales(self, scales: Operand, scheme: Scheme, shape: Shape, like: Operand) -> Array:
        source = np.broadcast_to(scales.library.host(scales.array), shape)
        rounded, target = like.library.allocate(shape, scheme._scale_element)
        cast = _plain(scheme.format)
        _call("round_scales", source, scales.element, cast, target, scheme._scale_element)
        return like.library.publish(rounded, like.array)

    def quantize(
        self,
        x: Operand,
        scheme: Scheme,
        cast: Cast,
        random: Random,
        result: Element,
        scale: Array | None,
    ) -> tuple[Array, Array]:
        library = x.library
        if scale is not None:
            scales = library.host(scale)
            return _run("quantize_scaled", x, cast, result, None, random, scheme, scales), scale
        scale, scales = library.allocate(scheme._scale_shape(x.array.shape), scheme._scale_element)
        if 0 in x.array.shape:
            ones = np.broadcast_to(np.uint8(1), scales.shape)  # the scale of an empty block
            _call("round_scales", ones, "uint8", cast, scales, scheme._scale_element)
        data = _run("quantize", x, cast, result, None, random, scheme, scales)
        return data, library.publish(scale, x.array)

    def dequantize(
        self, codes: Operand, scale: Array, scheme: Scheme, result: str, out: Array | None
    ) -> Array:
        scales = _plain_words(codes.library.host(scale))
        return _run(
            "dequantize", codes, _plain(scheme.format), result, out, _NO_RANDOM, scheme, scales
        )


def _plain(format: Format) -> Cast:
    return make_cast(format, "nearest_even", "nonfinite")


def _run(
    verb: str,
    x: Operand,
    cast: Cast,
    result: Element,
    out: Array | None,
    random: Random = _NO_RANDOM,
    scheme: Scheme | None = None,
    scales: npt.NDArray[Any] | None = None,
) -> Array:
    """Fill `out`, or a new array, of x's shape."""
    array, element, library = x
    source = library.host(array)
    if out is not None:
        _call(verb, source, element, cast, library.host(out), result, random, scheme, scales)
        return out
    allocated, target = library.allocate(source.shape, result)
    _call(verb, source, element, cast, target, result, random, scheme, scales)
    return library.publish(allocated, array)


def _call(
    verb: str,
    source: npt.NDArray[Any],
    element: Element,
    cast: Cast,
    target: npt.NDArray[Any],
    result: Element,
    random: Random = _NO_RANDOM,
    scheme: Scheme | None = None,
    scales: npt.NDArray[Any] | None = None,
) -> None:
    seed, offset, bits = random
    findings = _core.run(
        runtime.isa,
        runtime.threads,
        settings.pack(verb, cast, element, source.dtype.isnative, result, scheme),
        source,
        target,
        scales,
        scheme._block_shape(source.shape) if scheme else (),
        None if bits is None else _plain_words(bits.library.host(bits.array)),
        seed,
        offset,
    )
    if findings & settings.FOUND_BAD_CODE:
        format = element if isinstance(element, Format) else cast.format
        raise ValueError(
            f"the codes of {format.name} have {format.bits} bits, and the array holds higher ones"
        )
    if findings & settings.FOUND_NAN and cast.format.nan is None:
        raise ValueError(f"the array holds NaN, and {cast.format.name} has none")
    if findings & settings.FOUND_BAD_SCALE:
        raise ValueError("every given scale must be positive and finite in float32")


def _plain_words(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Contiguous, in this machine's byte order."""
    return np.ascontiguousarray(array if array.dtype.isnative else array.byteswap())


NATIVE = Native()
