"""Runs a conversion in the core, and raises for the bad values that it reports."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.protocol import NO_RANDOM, Array, Library, Random
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape


def convert(
    verb: str,
    source: npt.NDArray[Any],
    element: Element,
    cast: Cast,
    target: npt.NDArray[Any],
    result: Element,
    random: Random = NO_RANDOM,
    scheme: Scheme | None = None,
    scales: npt.NDArray[Any] | None = None,
    block: Shape = (),
    streamed: bool = False,
    factor: float = 1.0,
) -> None:
    """Fill `target`. A scheme may be packed along the last axis alone.

    `block` replaces the scheme's, `streamed` bypasses the caches, and `factor` is the tensor scale.
    """
    (seed, offset, bits), shape = random, target.shape if verb == "dequantize" else source.shape
    findings = _core.run(
        runtime.isa,
        runtime.threads,
        settings.pack(verb, cast, element, source.dtype.isnative, result, scheme, streamed, factor),
        source,
        target,
        scales,
        block or geometry.block_shape(scheme, shape) if scheme else (),
        None if bits is None else plain_words(bits.library.host(bits.array)),
        seed,
        offset,
    )
    if findings:
        report(findings, element, cast.format)


def report(findings: int, element: Element, format: Format) -> None:
    """Raise for what the core found in an array of `element`, on the way to or from `format`."""
    if findings & settings.FOUND_BAD_CODE:
        read = element if isinstance(element, Format) else format
        raise ValueError(
            f"the codes of {read.name} have {read.bits} bits, and the array holds higher ones"
        )
    if findings & settings.FOUND_NAN and format.nan is None:
        raise ValueError(f"the array holds NaN, and {format.name} has none")
    if findings & settings.FOUND_BAD_SCALE:
        raise ValueError("every given scale must be positive and finite in float32")


def factor_of(tensor_scale: Array | None, library: Library) -> float:
    """A tensor scale as a number, which is 1 if there is none."""
    if tensor_scale is None:
        return 1.0
    return float(plain_words(library.host(tensor_scale)).view(np.float32)[0])


def plain_cast(format: Format) -> Cast:
    """A default `Cast`, for calls that must name a format but round nothing to it."""
    return make_cast(format, "nearest_even", "nonfinite")


def plain_words(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The array, or a copy that is contiguous and in this machine's byte order."""
    if not array.dtype.isnative:
        array = array.byteswap().view(array.dtype.newbyteorder())
    return np.ascontiguousarray(array)
