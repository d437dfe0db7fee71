"""`cast`, `round`, `encode` and `decode`: conversions without scales."""

from typing import Any

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Array, Operand, Random
from fp8kit._ops import small_casts
from fp8kit._ops.arguments import as_codes, random_source, require_result
from fp8kit._ops.array_types import ArrayLike, Kind
from fp8kit._spec.cast import Cast, Overflow, Rounding, is_widening, make_cast
from fp8kit._spec.elements import FLOATS, Element, FloatLike, element_of, float_of
from fp8kit._spec.format import Format, FormatLike


def cast(
    x: ArrayLike[Kind],
    to: FormatLike | FloatLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: int | Array | None = None,
    offset: int = 0,
    random_bits: Array | None = None,
    out: Array | None = None,
) -> Kind:
    """Round each value once to a format or a float type, and return an array of that dtype.

    The sign is kept, on zero too where the format has -0. NaN gives NaN, and raises `ValueError`
    in a format without one. Widening is exact where the type holds the value.

    Args:
        x: A NumPy, torch or JAX array of any real type and layout, a list or a number. The result
            is a C-ordered array of the same library, on the same device.
        to: A format of at most 8 bits, `"float16"`, `"bfloat16"` or `"float32"`, by name or dtype.
            An array of a byte format can also be widened to `"float64"`, with no option but `out`.
        rounding: A tie goes to the even code under `"nearest_even"`. `"stochastic"` takes the
            larger magnitude with a probability equal to the position between the two.
            `"to_odd"` gives an inexact value the neighbour whose code is odd.
        overflow: `"nonfinite"` gives Inf, or NaN if the format has no Inf. `"saturate"` gives the
            max, for Inf too. `"propagate"` gives the max for finite values alone. `"infinity"`
            gives Inf, or the max if the format has no Inf.
        seed: For stochastic rounding, in [0, 2**64), or an int64 tensor that holds those bits. JAX
            also takes a traced integer, a (low, high) pair of uint32 or a key. By default a fresh
            one, which torch tensors draw from torch's generator.
        offset: The position of the first element in the random stream, so that a slice can be cast
            as it would be in the whole array.
        random_bits: A uint16 array of x's shape, to use instead of the generator.
        out: A C-contiguous array of the result's shape and dtype, apart from the input.

    >>> cast([0.3, 465.0], "e4m3fn").tolist()
    [0.3125, nan]
    >>> cast(cast([0.3, 465.0], "e4m3fn", overflow="saturate"), "float32").tolist()
    [0.3125, 448.0]
    >>> cast([0.3], "bfloat16", rounding="toward_zero").tolist()
    [0.298828125]
    """
    is_plain = out is None and seed is None and random_bits is None and offset == 0
    if is_plain and (quick := small_casts.try_cast(x, to, rounding, overflow)) is not None:
        return quick
    made = _cast(x, to, rounding, overflow, seed, offset, random_bits, out)
    if is_plain:
        small_casts.remember(x, to, rounding, overflow)
    return made


def _cast(
    x: Any,
    to: FormatLike | FloatLike,
    rounding: Rounding,
    overflow: Overflow,
    seed: int | Array | None,
    offset: int,
    random_bits: Array | None,
    out: Array | None,
) -> Array:
    source, result = adopt(x), element_of(to)
    if source.element == "uint8" and isinstance(result, str):
        raise TypeError(
            "x holds uint8, which looks like codes: use decode() for those, or the array "
            f"library's own conversion of numbers to {result}"
        )
    backend = backend_for(source)
    if not is_widening(source.element, result, rounding, overflow):
        rule = make_cast(_target_format(result), rounding, overflow)
        random = random_source(source, rounding, seed, offset, random_bits)
        require_result(source, result, out, random.bits)
        return source.library.differentiable(
            "cast", "identity", lambda: backend.encode(source, rule, random, result, out), x
        )

    wide, format = float_of("a target that is no format", result), source.element
    if not isinstance(format, Format):
        raise TypeError(
            f"cast widens arrays of a byte format to {wide}, and this one holds {format}: use "
            "decode() for codes, or the array library's own conversion"
        )
    defaults = (rounding, overflow, seed, offset) == ("nearest_even", "nonfinite", None, 0)
    if not defaults or random_bits is not None:
        raise ValueError(f"widening to {wide} takes no option but out")
    require_result(source, wide, out)
    return source.library.differentiable(
        "cast", "identity", lambda: backend.decode(source, format, wide, out), x
    )


def _target_format(result: Element) -> Format:
    is_format = isinstance(result, Format)
    return Format.of(result if is_format else float_of("a target that is no format", result))


def encode(
    x: ArrayLike[Kind],
    format: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: int | Array | None = None,
    offset: int = 0,
    random_bits: Array | None = None,
    out: Array | None = None,
) -> Kind:
    """Round each value once to a format, and return the codes.

    They are uint8, or uint16 for a format of more than 8 bits, or uint32 for one of more than 16.
    It takes every format in every array library. Options and special values are as in `cast`.

    >>> encode([1.0, -0.0, float("nan")], "e4m3fn").tolist()
    [56, 128, 127]
    """
    source = adopt(x)
    backend = backend_for(source)
    rule = make_cast(Format.of(format), rounding, overflow)
    random = random_source(source, rounding, seed, offset, random_bits)
    require_result(source, rule.format._code_type, out, random.bits)
    return backend.encode(source, rule, random, rule.format._code_type, out)


def round(
    x: ArrayLike[Kind],
    format: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "nonfinite",
    seed: int | Array | None = None,
    offset: int = 0,
    random_bits: Array | None = None,
    out: Array | None = None,
) -> Kind:
    """Round each value once to a format, and keep x's dtype: float32 for integers and bool.

    Options and special values are as in `cast`. A finite result that x's dtype cannot hold is an
    overflow, the max being the largest value that both hold. The gradient is 1 everywhere.

    >>> round([0.3, 1000.0], "binary8p4se").tolist()
    [0.3125, inf]
    """
    source = adopt(x)
    backend = backend_for(source)
    kept = isinstance(source.element, Format) or source.element in FLOATS
    result = source.element if kept else "float32"
    rule = make_cast(Format.of(format), rounding, overflow, result)
    random = random_source(source, rounding, seed, offset, random_bits)
    require_result(source, result, out, random.bits)

    def compute() -> Array:
        if isinstance(result, Format):
            return _round_within(result, source, rule, random, out)
        return backend.round(source, rule, random, result, out)

    return source.library.differentiable("round", "identity", compute, x)


def _round_within(own: Format, x: Operand, rule: Cast, random: Random, out: Array | None) -> Array:
    """`round` for an array of the format `own`: round, then convert back, which is exact."""
    backend = backend_for(x)
    if own.nan is None:  # `own` has neither NaN nor Inf to mark an overflow
        rule = make_cast(rule.format, rule.rounding, "saturate", own)
    # On a device, where NaN cannot raise, a code of a format without NaN would lose it.
    if rule.format.nan is None or rule.format.bits > 8:
        rounded = Operand(backend.round(x, rule, random, "float32", None), "float32", x.library)
    else:
        rounded = Operand(backend.encode(x, rule, random, "uint8", None), rule.format, x.library)
    return backend.encode(rounded, make_cast(own, "nearest_even", "nonfinite"), Random(), own, out)


def decode(
    codes: ArrayLike[Kind],
    format: FormatLike,
    *,
    dtype: FloatLike = "float32",
    out: Array | None = None,
) -> Kind:
    """The values that codes, of the type that `encode` gives, stand for in a format.

    They are exact where `dtype` holds them, as float32 and float64 always do, and rounded to
    nearest even otherwise. A code with more bits than the format raises `ValueError`.

    >>> decode([56, 128, 127], "e4m3fn").tolist()
    [1.0, -0.0, nan]
    """
    known, result = Format.of(format), float_of("dtype", dtype)
    source = as_codes(adopt(codes), known._code_type)
    backend = backend_for(source)
    if source.element not in (known._code_type, known, known._canonical_name):
        raise TypeError(
            f"the codes of {known} must be {known._code_type}; got an array of {source.element}"
        )
    require_result(source, result, out)
    return source.library.differentiable(
        "decode", "undefined", lambda: backend.decode(source, known, result, out), codes
    )
