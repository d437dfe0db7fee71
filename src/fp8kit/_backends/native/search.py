"""Scales by the rule "search". The core takes a matrix with one block in each row."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.native.calls import plain_words
from fp8kit._backends.native.matrices import host_floats
from fp8kit._backends.protocol import Operand
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast
from fp8kit._spec.scheme import Scheme, Shape

_NO_TARGET = np.empty(0, np.uint8)


def search(
    x: Operand,
    scheme: Scheme,
    cast: Cast,
    factor: float,
    importance: Operand | None,
    scales: npt.NDArray[Any],
) -> None:
    """Fill `scales`, given the tensor scale `factor`."""
    values, element = x.library.host(x.array), x.element
    if element == "float64":  # finite values stay finite
        values = values.view(np.dtype(float).newbyteorder(values.dtype.byteorder))
        limit = np.where(np.isinf(values), np.inf, np.finfo(np.float32).max)
        values, element = values.clip(-limit, limit).astype(np.float32), "float32"
    elif element not in ("float16", "bfloat16", "float32"):
        values, element = host_floats(x), "float32"
    shape, block = values.shape, geometry.block_shape(scheme, values.shape)
    rows, weights = _in_rows(plain_words(values).reshape(shape), block), None
    if importance is not None:
        weights = host_floats(importance)
        if not (np.isfinite(weights).all() and (weights >= 0).all()):
            raise ValueError("importance must be finite, and not negative")
        # Weights that only vary along the last axis are given once, for one row of blocks.
        repeats = weights.size == weights.shape[-1] if weights.ndim else True
        if repeats and shape:
            weights, shape = weights.reshape(-1), (*block[:-1], shape[-1])
        weights = _in_rows(np.broadcast_to(weights, shape), block)
    packed = settings.pack("search", cast, element, True, "uint8", scheme, factor=factor)
    arrays = rows, _NO_TARGET, scales, (1, rows.shape[1]), weights
    _core.run(
        runtime.isa, runtime.threads, packed, *arrays, 0, 0 if weights is None else weights.size
    )


def _in_rows(x: npt.NDArray[Any], block: Shape) -> npt.NDArray[Any]:
    """Each block as a row, with zeros where it reaches past an edge."""
    short = [(0, -length % size) for length, size in zip(x.shape, block, strict=True)]
    if any(after for _, after in short):
        x = np.pad(NUMPY.view(x, f"uint{8 * x.itemsize}"), short)
    pairs = zip(x.shape, block, strict=True)
    split = x.reshape([part for length, size in pairs for part in (length // size, size)])
    axes = [*range(0, split.ndim, 2), *range(1, split.ndim, 2)]
    return np.ascontiguousarray(split.transpose(axes)).reshape(-1, math.prod(block))
