"""`to_attribute`: the text that MLIR's own printer writes."""

import functools
import math
from typing import Any, Literal, get_args

import numpy as np

from fp8kit._backends.libraries import adopt
from fp8kit._spec.format import Format, FormatLike, byte_format
from fp8kit._spec.options import require_choice
from fp8kit.compilers.mlir._literals import Codes

Kind = Literal["scalar", "tensor", "vector"]

_LONGEST_LIST = 100  # elements; MLIR writes more as a blob


def to_attribute(array: Any, format: FormatLike | None = None, *, kind: Kind | None = None) -> str:
    """An array as an MLIR attribute, written as MLIR's printer writes it.

    Nothing is rounded, and every code survives parsing: -0 keeps its sign, and Inf and each NaN
    are written as hex codes. Equal codes become a splat, and over 100 others a hex blob.

    Args:
        array: A NumPy, torch or JAX array or NumPy scalar, on any device, with a format's dtype.
        format: The format of uint8 codes, for a library that lacks its dtype. A format that MLIR
            lacks raises `ValueError`.
        kind: `"tensor"` or `"vector"` for a dense attribute of that type, or `"scalar"` for a
            float attribute. By default `"scalar"` for a NumPy scalar, and otherwise `"tensor"`.

    >>> import fp8kit as fp8
    >>> to_attribute(fp8.cast([2.0, 500.0], "e4m3fn"))
    'dense<[2.000000e+00, 0x7F]> : tensor<2xf8E4M3FN>'
    """
    require_choice("kind", kind, (*get_args(Kind), None))
    kind = kind or ("scalar" if isinstance(array, np.generic) else "tensor")
    codes, known = _codes(array, format)
    name = known.name_in("mlir")
    if kind == "scalar":
        if codes.ndim:
            raise ValueError(f"a scalar attribute needs shape (); got {codes.shape}")
        return f"{_literals(known)[int(codes)]} : {name}"
    if kind == "vector" and not codes.size:
        raise ValueError(f"MLIR has no empty vectors; got shape {codes.shape}")
    sizes = "".join(f"{size}x" for size in codes.shape)
    return f"dense<{_elements(codes, _literals(known))}> : {kind}<{sizes}{name}>"


def _codes(x: Any, format: FormatLike | None) -> tuple[Codes, Format]:
    """An array's codes on the host, and a format for them that MLIR has."""
    array, element, library = adopt(x)
    known = element if format is None else byte_format(format, "to_attribute")
    if not isinstance(known, Format):
        raise TypeError(
            f"to_attribute takes arrays of a format, and this one holds {element}: "
            "cast() it first, or pass uint8 codes with their format"
        )
    known.name_in("mlir")
    if element not in ("uint8", known):
        raise TypeError(f"the codes of {known} must be uint8; got an array of {element}")
    codes = library.host(array.detach().cpu() if library.name == "torch" else array).view(np.uint8)
    if int(codes.max(initial=0)) >> known.bits:
        raise ValueError(
            f"the codes of {known} have {known.bits} bits, and the array holds higher ones"
        )
    return codes, known


def _elements(codes: Codes, literals: tuple[str, ...]) -> str:
    if not codes.size:
        return ""
    if (lowest := int(codes.min())) == codes.max():
        return literals[lowest]
    if codes.size > _LONGEST_LIST:
        return f'"0x{codes.tobytes().hex().upper()}"'

    def nested(item: int | list[Any]) -> str:
        return literals[item] if isinstance(item, int) else f"[{', '.join(map(nested, item))}]"

    return nested(codes.tolist())


@functools.cache
def _literals(format: Format) -> tuple[str, ...]:
    """The text of each code."""
    return tuple(
        _decimal(value) if math.isfinite(value) else f"0x{code:X}"
        for code, value in enumerate(format.values.tolist())
    )


def _decimal(value: float) -> str:
    """Six digits and a zero, which are far more than it takes to tell two codes apart.

    LLVM first cuts the exact digits to about 20 bits, and rounds half up only what is left over
    six. So 2**-10 ends in 62 and 2**-9 in 13, and doing the same keeps the texts comparable.
    """
    numerator, denominator = abs(value).as_integer_ratio()
    places = denominator.bit_length() - 1
    exact = numerator * 5**places
    cut = max(exact.bit_length() - 20, 0) * 59 // 196  # just under log10(2)
    digits = exact // 10**cut
    surplus = max(len(str(digits)) - 6, 0)
    digits = (digits + 10**surplus // 2) // 10**surplus
    return f"{math.copysign(digits * 10.0 ** (cut + surplus - places), value):.6e}"
