"""One conversion as a StableHLO module: the portable back end, lowered by JAX."""

from fp8kit._ops.casts import cast, decode, encode
from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape

try:
    import jax
except ModuleNotFoundError as error:
    raise OSError("StableHLO is lowered by JAX: install fp8kit with the extra [jax]") from error

from fp8kit._backends.libraries.jax import JAX


def module(
    source: Element, target: Element, rounding: Rounding, overflow: Overflow, shape: Shape
) -> str:
    """The module's text. A format that JAX lacks is `ui8`, and a seed is a second argument."""

    def convert(x: jax.Array, seed: jax.Array | None = None) -> object:
        if isinstance(source, Format):
            return decode(x, source, dtype=str(target))
        verb = cast if JAX.has_dtype(target) else encode
        return verb(x, target, rounding=rounding, overflow=overflow, seed=seed)

    with jax.enable_x64("float64" in (source, target)):
        stored = source if JAX.has_dtype(source) else "uint8"
        arguments = [jax.ShapeDtypeStruct(shape, JAX.dtype(stored))]
        if rounding == "stochastic":
            arguments.append(jax.ShapeDtypeStruct((2,), "uint32"))
        return jax.jit(convert, keep_unused=True).lower(*arguments).as_text()
