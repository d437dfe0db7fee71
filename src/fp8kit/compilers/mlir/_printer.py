"""`to_attribute`: the text that MLIR's own printer writes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import numpy.typing as npt

from fp8kit._ops.host import HostArray, parts_to_host, to_host
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.format import Format, FormatLike, byte_format
from fp8kit._spec.options import require_choice
from fp8kit.compilers.mlir._decimals import literal

Kind = Literal["scalar", "tensor", "vector"]

_LONGEST_LIST = 100  # elements; MLIR writes more as a blob
_FLOAT_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def to_attribute(array: Any, format: FormatLike | None = None, *, kind: Kind | None = None) -> str:
    """An array as an MLIR attribute, written as MLIR's printer writes it.

    Nothing is rounded, and every code survives parsing: -0 keeps its sign, and Inf and each NaN
    are written as hex codes. Equal codes become a splat, and over 100 others a hex blob.

    Args:
        array: A NumPy, torch or JAX array or NumPy scalar, on any device, with a format's dtype,
            float16, bfloat16 or float32. A `ScaledArray` gives a dictionary of its `block`, its
            unpacked `data`, its `scale` and any `tensor_scale`.
        format: The format of uint8 codes, for a library that lacks its dtype. A format that MLIR
            lacks raises `ValueError`. `"uint8"` writes the bytes themselves, such as packed FP4.
        kind: `"tensor"` or `"vector"` for a dense attribute of that type, or `"scalar"` for a
            float attribute. By default `"scalar"` for a NumPy scalar, and otherwise `"tensor"`.

    >>> import fp8kit as fp8
    >>> to_attribute(fp8.cast([2.0, 500.0], "e4m3fn"))
    'dense<[2.000000e+00, 0x7F]> : tensor<2xf8E4M3FN>'
    """
    require_choice("kind", kind, (*get_args(Kind), None))
    if isinstance(array, ScaledArray):
        if format is not None:
            raise ValueError("a ScaledArray knows its format, so it takes no `format`")
        return _dictionary(array, kind)
    stored = to_host(array)
    if isinstance(format, str) and format == "uint8":
        if stored.words.itemsize != 1 or kind not in (None, "tensor"):
            raise TypeError('`format="uint8"` writes a tensor, from an array of single bytes')
        return _dense(stored.words, str, "tensor", "ui8")
    if format is not None:
        known = byte_format(format, "`format`")
        known.name_in("mlir")
        if stored.element not in ("uint8", known):
            raise TypeError(f"the codes of {known} must be uint8; got an array of {stored.element}")
        stored = stored._replace(element=known)
    return _attribute(stored, kind or ("scalar" if isinstance(array, np.generic) else "tensor"))


def _dictionary(scaled: ScaledArray, kind: Kind | None) -> str:
    if kind == "scalar":
        raise ValueError("the parts of a ScaledArray are tensors or vectors, not scalars")
    block = ", ".join(map(str, geometry.block_shape(scaled.scheme, scaled.shape)))
    entries = [f"block = array<i64{': ' * bool(block)}{block}>"]
    for name, part in parts_to_host(scaled)._asdict().items():
        if part is not None:
            entries.append(f"{name} = {_attribute(part, kind or 'tensor')}")
    return f"{{{', '.join(entries)}}}"


def _attribute(array: HostArray, kind: Kind) -> str:
    codes, element = array
    if not isinstance(element, Format) and element not in _FLOAT_TYPES:
        raise TypeError(
            f"to_attribute takes arrays of a format, {', '.join(_FLOAT_TYPES)}, and this one holds "
            f"{element}: cast() it first, or pass uint8 codes with their format"
        )
    format = Format.of(element)
    name = format.name_in("mlir") if isinstance(element, Format) else _FLOAT_TYPES[element]
    if int(codes.max(initial=0)) >> format.bits:
        raise ValueError(
            f"the codes of {format} have {format.bits} bits, and the array holds higher ones"
            + ": if it is packed, unpack() it" * (format.bits == 4)
        )
    if kind == "scalar":
        if codes.ndim:
            raise ValueError(f"a scalar attribute needs shape (); got {codes.shape}")
        return f"{literal(int(codes), format)} : {name}"
    if kind == "vector" and not codes.size:
        raise ValueError(f"MLIR has no empty vectors; got shape {codes.shape}")
    return _dense(codes, partial(literal, format=format), kind, name)


def _dense(codes: npt.NDArray[Any], spell: Callable[[int], str], kind: Kind, name: str) -> str:
    sizes = "".join(f"{size}x" for size in codes.shape)
    return f"dense<{_elements(codes, spell)}> : {kind}<{sizes}{name}>"


def _elements(codes: npt.NDArray[Any], spell: Callable[[int], str]) -> str:
    if not codes.size:
        return ""
    if (lowest := int(codes.min())) == codes.max():
        return spell(lowest)
    if codes.size > _LONGEST_LIST:
        return f'"0x{codes.astype(codes.dtype.newbyteorder("<")).tobytes().hex().upper()}"'

    def nested(item: int | list[Any]) -> str:
        return spell(item) if isinstance(item, int) else f"[{', '.join(map(nested, item))}]"

    return nested(codes.tolist())
