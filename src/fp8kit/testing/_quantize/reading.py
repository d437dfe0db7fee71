"""Calls the function under audit, and finds how the arrays that it returns are laid out."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._ops.host import HostArray, to_host
from fp8kit._ops.layouts import pairs_as_bytes
from fp8kit._ops.scaled_array import ScaledArray, array_names
from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scale_type
from fp8kit.testing._cast.subject import RefusedError, call_guarded
from fp8kit.testing._quantize.matrices import Floats, Matrices

Packing = Literal["low_first", "high_first", "halves", "unpacked"]
ScaleLayout = Literal["plain", "padded", "transposed", "swizzled"]

_MOST_ERROR = 0.5  # of a right reading, relative to the input. A wrong one has about 1 or more.


class Outputs(NamedTuple):
    """What the function returned for `x`."""

    x: Floats
    codes: npt.NDArray[np.uint8]
    scale: HostArray
    tensor_scale: float


class Quantized(NamedTuple):
    """The outputs as numbers: a matrix of elements, and a stored scale for each block."""

    x: Floats
    elements: Floats
    scales: Floats
    tensor_scale: float
    values: Floats


class Convention(NamedTuple):
    """One way to read a function's outputs."""

    packing: Packing
    layout: ScaleLayout
    inverts_scales: bool
    inverts_tensor_scale: bool

    def read(self, outputs: Outputs, matrices: Matrices) -> Quantized | None:
        """None if the outputs do not have the sizes that it needs."""
        codes = _codes(outputs.codes, self.packing, matrices)
        words = _scale_words(outputs.scale.words, self.layout, matrices.grid)
        if codes is None or words is None:
            return None
        known = matrices.scheme.format.values
        elements = np.append(known, np.nan).take(codes, mode="clip")  # NaN for what is no code
        scales = outputs.scale._replace(words=words.ravel()).values(np.float64)
        scales = 1 / scales if self.inverts_scales else scales
        whole = np.float64(outputs.tensor_scale) ** (-1 if self.inverts_tensor_scale else 1)
        values = elements * (scales * whole)[matrices.owner]
        return Quantized(outputs.x, elements, scales, float(whole), values)


def call(function: Callable[[Any], Any], x: Floats, matrices: Matrices) -> Outputs:
    """Raises `RefusedError` if the function raises, or returns what the scheme has no place for."""
    scheme, result = matrices.scheme, call_guarded(function, matrices.in_source_type(x))
    if isinstance(result, ScaledArray):
        result = [getattr(result, name) for name in array_names(result.scheme)]
    names = array_names(scheme)
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise RefusedError(f"it must return ({', '.join(names)})")
    data, scale, *whole = (call_guarded(to_host, pairs_as_bytes(part)) for part in result)
    kind = scale_type(scheme).element
    if data.element not in (scheme.format, "uint8", "int8"):
        raise RefusedError(f"its data holds {data.element}, not {scheme.format} or uint8 codes")
    if _are_codes(scale.element, kind):
        scale = scale._replace(element=kind)
    elif scale.element not in FLOATS:
        raise RefusedError(f"its scales hold {scale.element}, not {kind} or a float type")
    if whole and (whole[0].words.size != 1 or whole[0].element not in FLOATS):
        raise RefusedError("its tensor scale is not one float")
    return Outputs(x, data.words, scale, whole[0].values(np.float64).item() if whole else 1.0)


def best_convention(outputs: Outputs, matrices: Matrices) -> Convention | None:
    """The one that brings the outputs nearest to the input, if any comes near."""
    errors = {}
    for convention in _conventions(outputs, matrices):
        if read := convention.read(outputs, matrices):
            # A kernel that does not saturate has some NaN in a block, and is still readable.
            squares = np.where(np.isfinite(read.values), [read.values - read.x, read.x], 0) ** 2
            error, size = (matrices.per_block(np.add, each) for each in squares)
            errors[convention] = error / size
    if not errors:
        shapes = geometry.stored_shape(matrices.scheme, matrices.shape), matrices.grid
        raise RefusedError(
            f"for an input of shape {matrices.shape}, its data and scales have shapes "
            f"{outputs.codes.shape} and {outputs.scale.words.shape}, "
            f"not {shapes[0]} and {shapes[1]}"
        )
    scores = {each: np.sqrt(np.fmin(error, 1)).mean() for each, error in errors.items()}
    best = min(scores, key=lambda each: scores[each])
    return best if scores[best] < _MOST_ERROR else None


def _are_codes(found: Element, wanted: Element) -> bool:
    return isinstance(wanted, Format) and found in (wanted, "uint8", "int8")


def _conventions(outputs: Outputs, matrices: Matrices) -> Iterator[Convention]:
    """The scheme's own comes first, and so wins a tie."""
    packings = get_args(Packing) if matrices.scheme.packed else ["unpacked"]
    of_scales = [False, True][: 1 + (outputs.scale.element in FLOATS)]
    of_tensor = [False, True][: 1 + matrices.scheme.tensor_scale]
    choices = itertools.product(packings, get_args(ScaleLayout), of_scales, of_tensor)
    return itertools.starmap(Convention, choices)


def _codes(data: npt.NDArray[Any], order: Packing, matrices: Matrices) -> npt.NDArray[Any] | None:
    shape = matrices.shape
    if data.size != math.prod(shape) // (1 if order == "unpacked" else 2):
        return None
    if order == "unpacked":
        return data.reshape(shape)
    axis = geometry.packed_axis(matrices.scheme)
    data = data.reshape(geometry.stored_shape(matrices.scheme, shape))
    codes = packing.unpack(packing.swap_nibbles(data) if order == "high_first" else data, axis)
    if order != "halves":
        return np.asarray(codes)
    if shape[axis] % (size := matrices.block[axis]):
        return None
    # Byte j of a block holds its elements j and j + size / 2, as in GGUF.
    places = np.arange(shape[axis]).reshape(-1, size // 2, 2).mT.ravel()
    return np.asarray(codes.take(places, axis))


def _scale_words(
    words: npt.NDArray[Any], layout: ScaleLayout, grid: tuple[int, ...]
) -> npt.NDArray[Any] | None:
    if layout == "swizzled":
        fits = words.size == math.prod(packing.swizzled_shape(grid))
        return packing.unswizzle(words, grid) if fits else None
    if layout == "padded":
        fits = words.ndim == 2 and words.shape[0] >= grid[0] and words.shape[1] >= grid[1]
        return words[: grid[0], : grid[1]] if fits else None
    if words.size != math.prod(grid):
        return None
    return words.reshape(grid) if layout == "plain" else words.reshape(grid[::-1]).T
