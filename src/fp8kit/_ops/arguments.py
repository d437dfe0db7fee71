"""Checks of the arguments that several verbs take."""

from typing import Any

import numpy as np

from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import NO_RANDOM, TRACED, Array, Library, Operand, Random
from fp8kit._spec.catalogue import ML_DTYPES
from fp8kit._spec.elements import INTEGERS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_integer
from fp8kit._spec.scheme import Scheme, Shape


def random_source(
    x: Operand, rounding: str, seed: Any, offset: int, random_bits: Array | None = None
) -> Random:
    """Where the random bits of a call come from."""
    if rounding != "stochastic":
        if seed is None and random_bits is None and offset == 0:
            return NO_RANDOM
        given = "seed" if seed is not None else "offset" if random_bits is None else "random_bits"
        raise ValueError(f"`{given}` needs `rounding='stochastic'`; rounding is {rounding!r}")
    if random_bits is None:
        offset = require_word("offset", offset)
        seed = x.library.fresh_seed(x.array) if seed is None else seed
        held = x.library.held_seed(seed, x.array)
        return Random(require_word("seed", seed) if held is None else held, offset)
    if seed is not None or offset != 0:
        raise ValueError("random_bits replaces the generator, so it takes no seed or offset")
    bits = adopt(random_bits)
    require_like("random_bits", bits, x, "uint16")
    return Random(bits=bits)


def require_word(option: str, value: Any) -> int:
    """Return a seed or an offset as an `int`."""
    if type(value) is not int and type(value).__name__.endswith("Tracer"):
        raise TypeError(f"{option} is traced: an offset is static, and a seed needs a JAX array")
    number = require_integer(option, value)
    if not 0 <= number < 2**64:
        raise ValueError(f"`{option}` must lie in [0, 2**64); got {number}")
    return number


def as_codes(source: Operand, code_type: str) -> Operand:
    """Narrow NumPy integers to the codes' type, since lists and Python numbers arrive as int64."""
    array = source.array
    if source.element == code_type or not isinstance(array, np.ndarray):
        return source
    if array.size and source.element not in INTEGERS:
        return source
    most = np.iinfo(code_type).max
    if array.size and not 0 <= array.min() <= array.max() <= most:
        raise ValueError(f"codes lie in 0..{most}; got {array.min()}..{array.max()}")
    return adopt(array.astype(code_type))


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether an array of one shape can be broadcast to another."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def require_like(
    option: str, operand: Operand, x: Operand, element: Element, wanted: Shape | None = None
) -> None:
    """Raise unless an operand holds `element`, and has x's device and by default its shape."""
    if operand.element != element:
        raise TypeError(f"{option} must have dtype {element}; got {operand.element}")
    shape, wanted = tuple(operand.array.shape), wanted or tuple(x.array.shape)
    if shape != wanted:
        raise ValueError(f"{option} must have the input's shape {wanted}; got {shape}")
    require_same_device(option, operand, x)


def require_same_device(option: str, operand: Operand, x: Operand) -> None:
    """Raise unless an operand is on x's device."""
    device, wanted = operand.library.device(operand.array), x.library.device(x.array)
    if wanted not in (device, TRACED):
        found = "traced, so pass the data as a JAX array" if device == TRACED else f"on {device}"
        raise ValueError(f"{option} must be on the data's device, {wanted}; it is {found}")


def require_result(
    x: Operand,
    result: Element,
    out: Array | None,
    *others: Operand | None,
    shape: Shape | None = None,
) -> None:
    """Raise unless x's library can hold the result, and `out`, if given, can take it."""
    library = x.library
    if not library.has_dtype(result):
        if isinstance(result, Format):
            remedy = "use round() for its values, or encode() for its codes"
        else:
            remedy = "turn on jax_enable_x64, or ask for float32"
        raise TypeError(f"{library.name} has no dtype for {result}: {remedy}")
    if out is None:
        return
    target = adopt(out)
    if target.library is not library:
        raise TypeError(f"out must be a {library.name} array like the input; got {type(out)}")
    require_like("out", target, x, result, shape)
    library.claim(out, (x, *filter(None, others)))


def storage_of(format: Format, library: Library) -> Element:
    """How scaled data is held: as codes, unless ml_dtypes and the library both have the dtype."""
    return format if format._canonical_name in ML_DTYPES and library.has_dtype(format) else "uint8"


def data_storage(scheme: Scheme, library: Library) -> Element:
    """How a scheme's data is held."""
    return "uint8" if scheme.packed else storage_of(scheme.format, library)
