"""`quantize` and `dequantize`: conversions with a scale for each block."""

from typing import Any

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Array, Operand
from fp8kit._ops.arguments import (
    broadcasts,
    random_source,
    require_result,
    require_same_device,
    storage_of,
)
from fp8kit._ops.array_types import ArrayLike, Held, Kind
from fp8kit._ops.scaled_array import ScaledArray, parts_of
from fp8kit._spec import geometry
from fp8kit._spec.cast import Rounding, make_cast
from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, SchemeLike, Shape, scale_type, scheme_of


def quantize(
    x: ArrayLike[Kind],
    scheme: SchemeLike = "channel",
    *,
    scale: ArrayLike[Any] | None = None,
    rounding: Rounding = "nearest_even",
    seed: int | Array | None = None,
    offset: int = 0,
) -> ScaledArray[Kind]:
    """Scale each block into the format's range: `scale = amax / max`, `element = x / scale`.

    The arithmetic is float32, and finite input gives a finite result. A block of zeros has scale 1.
    A block that holds NaN or Inf gets a NaN scale and codes of 0, and the others are untouched.

    Args:
        x: An array, as for `cast`.
        scheme: A `Scheme`, or `"tensor"`, `"channel"`, `"tile"`, `"block"` or `"mxfp8"`.
        scale: Positive, finite scales to use instead. They are broadcast to the scales' shape and
            rounded up to the scheme's `scale_format`. Finite values that overflow give the max.
        rounding: Of the elements, as for `cast`.
        seed: As for `cast`.
        offset: As for `cast`.

    >>> q = quantize([[896.0, 1.0], [0.0, 0.0]], "channel")
    >>> q.data.tolist(), q.scale.tolist()
    ([[448.0, 0.5], [0.0, 0.0]], [[2.0], [1.0]])
    """
    source, known = adopt(x), scheme_of(scheme)
    backend = backend_for(source)
    rule = make_cast(known.format, rounding, "propagate")
    random = random_source(source, rounding, seed, offset)
    storage = storage_of(known.format, source.library)

    def compute() -> tuple[Array, Array]:
        rounded = None
        if scale is not None:
            shape = geometry.scale_shape(known, source.array.shape)
            rounded = backend.round_scales(
                _given_scale(scale, known, shape, source), known, shape, source
            )
        return backend.quantize(source, known, rule, random, storage, rounded).arrays

    data, scales = source.library.differentiable("quantize", "undefined", compute, x, scale)
    return ScaledArray._unchecked(data, scales, known)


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
    require_result(parts.data, result, out, None if out is None else adopt(parts.scale))
    return parts.data.library.differentiable(
        "dequantize", "undefined", lambda: backend.dequantize(parts, result, out), *parts.arrays
    )
