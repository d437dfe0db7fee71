"""A conversion as a StableHLO module: the portable back end, lowered by JAX."""

from collections.abc import Callable

from fp8kit._ops.arguments import data_storage, storage_of
from fp8kit._ops.casts import cast, decode, encode
from fp8kit._ops.scaled_array import ScaledArray, array_names
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec import geometry
from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, scale_type

try:
    import jax
except ModuleNotFoundError as error:
    raise OSError("StableHLO is lowered by JAX: install fp8kit with the extra [jax]") from error

from fp8kit._backends.libraries.jax import JAX

Argument = tuple[Shape, Element]


def module(
    source: Element, target: Element, rounding: Rounding, overflow: Overflow, shape: Shape
) -> str:
    """The module's text. A format that JAX lacks is `ui8`, and a seed is a second argument."""

    def convert(x: jax.Array, seed: jax.Array | None = None) -> object:
        if isinstance(source, Format):
            return decode(x, source, dtype=str(target))
        verb = cast if JAX.has_dtype(target) else encode
        return verb(x, target, rounding=rounding, overflow=overflow, seed=seed)

    stored = source if JAX.has_dtype(source) or source == "float64" else "uint8"
    return _lowered(convert, [(shape, stored), *_seed(rounding)], "float64" in (source, target))


def quantizing_module(source: str, scheme: Scheme, rounding: Rounding, shape: Shape) -> str:
    """It returns the arrays of a `ScaledArray`: the data, the scales and any tensor scale."""

    def convert(x: jax.Array, seed: jax.Array | None = None) -> object:
        scaled = quantize(x, scheme, rounding=rounding, seed=seed)
        return [getattr(scaled, name) for name in array_names(scheme)]

    return _lowered(convert, [(shape, source), *_seed(rounding)], source == "float64")


def dequantizing_module(scheme: Scheme, target: str, shape: Shape) -> str:
    """It takes what `quantizing_module` returns."""

    def convert(data: jax.Array, scale: jax.Array, tensor_scale: jax.Array | None = None) -> object:
        return dequantize(ScaledArray(data, scale, scheme, tensor_scale=tensor_scale), dtype=target)

    kind = scale_type(scheme).element
    arguments: list[Argument] = [
        (geometry.stored_shape(scheme, shape), data_storage(scheme, JAX)),
        (
            geometry.scale_shape(scheme, shape),
            storage_of(kind, JAX) if isinstance(kind, Format) else kind,
        ),
        ((), "float32"),
    ]
    return _lowered(convert, arguments[: len(array_names(scheme))], target == "float64")


def _seed(rounding: Rounding) -> list[Argument]:
    return [((2,), "uint32")] if rounding == "stochastic" else []


def _lowered(function: Callable[..., object], arguments: list[Argument], has_float64: bool) -> str:
    with jax.enable_x64(has_float64):
        types = [jax.ShapeDtypeStruct(shape, JAX.dtype(element)) for shape, element in arguments]
        return jax.jit(function, keep_unused=True).lower(*types).as_text()
