"""Runs a conversion in the core, and raises for the bad values that it reports."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.protocol import NO_RANDOM, Array, BothWays, Library, Operand, Random
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast, make_cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape

HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy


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
    squares: npt.NDArray[np.float64] | None = None,
) -> None:
    """Fill `target`. A scheme may be packed along the last axis alone.

    `block` replaces the scheme's, `streamed` bypasses the caches, and `factor` is the tensor scale.
    Quantizing adds the squares of its errors, and of the source's values, to the two `squares`.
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
        squares,
    )
    if findings:
        report(findings, element, cast.format)


def both_ways(x: Operand, cast: Cast, random: Random, target: BothWays) -> None:
    """`Backend.quantize_both`, for a matrix that has elements and is wanted at least one way."""
    memory, (scheme, rows, columns, delay), nothing = x.library.memory, target, (None, None)
    findings = _core.quantize_both(
        runtime.isa,
        runtime.threads,
        settings.pack("quantize", cast, x.element, True, cast.format, scheme),
        memory(x.array),
        geometry.block_at_rank(scheme, 2),
        (memory(rows.data.array), memory(rows.scale)) if rows else nothing,
        (memory(columns.data.array), memory(columns.scale)) if columns else nothing,
        (memory(delay.peak), memory(delay.amax)) if delay else nothing,
        random.seed,
    )
    if findings:
        report(findings, x.element, cast.format)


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


def allocate(library: Library, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
    """`library.allocate`, on huge pages if large. NumPy asks for those itself; torch does not."""
    allocated, memory = library.allocate(shape, element)
    if memory.nbytes >= HUGE_PAGES_FROM and library.name == "torch":
        _core.prefer_huge_pages(memory)
    return allocated, memory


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
