"""`quantize` and `dequantize`: conversions with a scale for each block."""

import math
from typing import Any

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Array, Operand
from fp8kit._ops.arguments import (
    broadcasts,
    data_storage,
    random_source,
    require_result,
    require_same_device,
)
from fp8kit._ops.array_types import ArrayLike, Held, Kind
from fp8kit._ops.scaled_array import ScaledArray, parts_of
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding, make_cast
from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, SchemeLike, Shape, scale_type, scheme_of

_FLOAT32 = Scheme()


def quantize(
    x: ArrayLike[Kind],
    scheme: SchemeLike = "channel",
    *,
    scale: ArrayLike[Any] | None = None,
    rounding: Rounding = "nearest_even",
    seed: int | Array | None = None,
    offset: int = 0,
    tensor_scale: ArrayLike[Any] | None = None,
    importance: ArrayLike[Any] | None = None,
    random_bits: Array | None = None,
) -> ScaledArray[Kind]:
    """Scale each block into the format's range: `scale = amax / max`, `element = x / scale`.

    The arithmetic is float32, and finite input gives a finite result. A block of zeros has scale 1.
    A block that holds NaN or Inf gets a NaN scale and codes of 0, and the others are untouched.

    Args:
        x: An array, as for `cast`.
        scheme: A `Scheme`, or the name of a preset of `Scheme.of`.
        scale: Positive, finite scales to use instead. They are broadcast to the scales' shape and
            rounded up to the scheme's `scale_format`. Finite values that overflow give the max.
        rounding: Of the elements, as for `cast`.
        seed: As for `cast`.
        offset: As for `cast`.
        tensor_scale: For a scheme that has one, a positive number to use instead. Arrays that a
            loader fuses must share it.
        importance: For `scale_rule="search"`, the weight of each element's squared error. It is
            broadcast to x, so a layer can pass the mean square of each input.
        random_bits: As for `cast`: one for each element of x, even if the result is packed.

    >>> q = quantize([[896.0, 1.0], [0.0, 0.0]], "channel")
    >>> q.data.tolist(), q.scale.tolist()
    ([[448.0, 0.5], [0.0, 0.0]], [[2.0], [1.0]])
    """
    source, known = adopt(x), scheme_of(scheme)
    backend = backend_for(source)
    rule = make_cast(known.format, rounding, "propagate")
    random = random_source(source, rounding, seed, offset, random_bits)
    storage = data_storage(known, source.library)
    geometry.stored_shape(known, source.array.shape)
    weights = _importance(importance, source, known, scale is None)
    if known.tensor_scale and scale is not None and tensor_scale is None:
        raise ValueError("with given scales, this scheme needs their `tensor_scale` too")
    if tensor_scale is not None and not known.tensor_scale:
        raise ValueError(f"{known!r} has no tensor_scale")

    def compute() -> tuple[Array, ...]:
        rounded = whole = None
        if tensor_scale is not None:
            given = adopt(tensor_scale)
            if math.prod(given.array.shape) != 1:
                raise ValueError(f"tensor_scale must be one number; got {tuple(given.array.shape)}")
            given = _given_scale(given.array.reshape(()), _FLOAT32, (), source)
            whole = backend.round_scales(given, _FLOAT32, (), source)
        if scale is not None:
            shape = geometry.scale_shape(known, source.array.shape)
            rounded = backend.round_scales(
                _given_scale(scale, known, shape, source), known, shape, source
            )
        return backend.quantize(
            source, known, rule, random, storage, rounded, whole, weights
        ).arrays

    arrays = source.library.differentiable("quantize", "undefined", compute, x, scale, tensor_scale)
    return ScaledArray._unchecked(arrays[0], arrays[1], known, *arrays[2:])


def _importance(given: Any, x: Operand, scheme: Scheme, finds_scales: bool) -> Operand | None:
    if not (finds_scales and scheme.scale_rule == "search"):
        if given is not None:
            raise ValueError("importance needs scale_rule='search', and no given scale")
        return None
    weights = None if given is None else adopt(given)
    for each in filter(None, (x, weights)):
        if (device := each.library.device(each.array)) != "cpu":
            raise ValueError(
                f"scale_rule='search' runs on eager arrays on the CPU; got a {device} one"
            )
    if weights and not broadcasts(found := tuple(weights.array.shape), tuple(x.array.shape)):
        raise ValueError(f"importance has shape {found}, which does not broadcast to x's")
    return weights


def _given_scale(scale: Any, scheme: Scheme, shape: Shape, x: Operand) -> Operand:
    given = adopt(scale)
    if given.element == "uint8" and isinstance(scale_type(scheme).element, Format):
        raise TypeError(
            "scale takes values, and uint8 looks like codes: "
            f"use decode(scale, {scheme.scale_format!r})"
        )
    if given.library.device(given.array) != "cpu":
        require_same_device("scale", given, x)
    if not broadcasts(found := tuple(given.array.shape), shape):
        raise ValueError(
            f"a scale of shape {found} does not broadcast to the scales' shape {shape}"
        )
    return given


def dequantize(
    scaled: ScaledArray[Held], *, dtype: FloatLike = "float32", out: Array | None = None
) -> Held:
    """The values `element * scale`: the float32 product, rounded to `dtype`.

    A finite element times a finite scale is clamped to the range of `dtype`. A NaN scale makes its
    whole block NaN.

    >>> dequantize(quantize([[896.0, 1.1]])).tolist()
    [[896.0, 1.125]]
    """
    parts, result = parts_of(scaled), float_of("dtype", dtype)
    backend = backend_for(parts.data)
    require_result(
        parts.data, result, out, None if out is None else adopt(parts.scale), shape=parts.shape
    )
    return parts.data.library.differentiable(
        "dequantize", "undefined", lambda: backend.dequantize(parts, result, out), *parts.arrays
    )
