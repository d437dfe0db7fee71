"""Arithmetic on raw arrays. It needs no ml_dtypes, which is slow to import."""

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import RAW_WORDS
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Operand, Parts, Random
from fp8kit._spec.cast import make_cast
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, unpacked_scheme
from fp8kit.checkpoint._files.safetensors import RawArray
from fp8kit.checkpoint._files.scratch import scratch


def quantize(
    words: RawArray,
    element: Element,
    scheme: Scheme,
    scale: RawArray | None = None,
    factor: float = 1.0,
    squares: npt.NDArray[np.float64] | None = None,
    random: Random | None = None,
) -> tuple[RawArray, RawArray]:
    """The codes and scales of a matrix. `scale` is used in place of those that it would get.

    Here and below, codes are a byte each, and `factor` is the tensor scale. The sums of the
    squares of the errors, and of the originals, are added to the two `squares`. With `random`,
    rounding is stochastic.
    """
    cast = make_cast(scheme.format, "stochastic" if random else "nearest_even", "propagate")
    source = Operand(words, element, RAW_WORDS)
    made = NATIVE.quantize(
        source,
        scheme,
        cast,
        random or Random(),
        scheme.format,
        scale,
        np.array(factor, np.float32),
        None,
        squares,
    )
    return made.data.array, made.scale


def dequantize(
    codes: RawArray, scale: RawArray, scheme: Scheme, result: str, factor: float = 1.0
) -> RawArray:
    """Each code times its scale, as `result`, in scratch memory."""
    source = Operand(codes, scheme.format, RAW_WORDS)
    products = scratch("products", codes.shape, result)
    NATIVE.dequantize(
        Parts(source, scale, unpacked_scheme(scheme), np.array(factor, np.float32)),
        result,
        products,
    )
    return products


def widen(
    words: RawArray, element: Element, result: str = "float32", purpose: str = "wide"
) -> RawArray:
    """The same values in scratch memory, as float32 unless they are in a format."""
    wide = scratch(purpose, words.shape, result)
    if isinstance(element, Format):
        NATIVE.decode(Operand(words, element, RAW_WORDS), element, result, wide)
    elif element == "bfloat16":
        wide[...] = words
        wide <<= 16
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            wide.view(np.float32)[...] = words.view(element)
    return wide


def floats(words: RawArray, element: Element) -> npt.NDArray[np.float32]:
    """The values as float32, in scratch memory."""
    return widen(words, element).view(np.float32)


def largest(words: RawArray, element: Element) -> float:
    """The largest magnitude, or NaN if there is one. `words` may be what `widen` gave."""

    def magnitude(some: RawArray) -> float:
        return float(np.abs(widen(some, element, purpose="largest").view(np.float32)).max())

    if not words.size:
        return 0.0
    # The bits of floats order as integers do: signed for those above zero, unsigned for the rest.
    sign = 1 << 8 * words.itemsize - 1
    top = int(words.max()) & sign - 1
    if isinstance(element, Format) and element.name not in ("float8_e4m3fn", "float8_e5m2"):
        return magnitude(words)
    top = max(top, int(words.view(f"i{words.itemsize}").max()))
    if element == "float64":
        return float(np.array([top], words.dtype).view(np.float64)[0])
    return magnitude(np.array([top], words.dtype))
