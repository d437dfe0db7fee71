"""`from_attribute`: the grammar of scalar and dense attributes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fp8kit._spec.format import Format
from fp8kit._spec.options import require_integer
from fp8kit._spec.scheme import Shape
from fp8kit.compilers.mlir._literals import Codes, Numbers, blob
from fp8kit.compilers.mlir._scanner import Scanner
from fp8kit.compilers.mlir._types import (
    CONTAINERS,
    MAX_RANK,
    ShapedType,
    element_type,
    shaped_type,
)


class _Attribute(NamedTuple):
    codes: Codes  # one for each element, or one for all
    type: ShapedType


def from_attribute(text: str, *, max_elements: int = 2**28) -> Any:
    """The NumPy array that a dense attribute holds, or the NumPy scalar of a float attribute.

    The bytes are those that MLIR's parser makes. A hex code is kept as it is, so each NaN keeps
    its own. A decimal is rounded to float64 and then to nearest in its type, and an overflow gives
    Inf, or else NaN, or else the max. In f8E8M0FNU a minus sign sets the code's top bit. Text that
    is malformed, has a type of more than 8 bits or passes a limit raises `ParseError`.

    Args:
        text: One whole attribute with its type. Lists nest at most 64 deep.
        max_elements: The largest array to make, since a few characters can ask for any size.

    >>> from_attribute("dense<[0.3, -2., 0x7F]> : tensor<3xf8E4M3FN>").tolist()
    [0.3125, -2.0, nan]
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, such as str(attribute); got {type(text).__name__}")
    if (max_elements := require_integer("max_elements", max_elements)) < 0:
        raise ValueError(f"max_elements must not be negative; got {max_elements}")
    scanner = Scanner(text)
    if scanner.sees(("dense_resource", "sparse")):
        scanner.fail("sparse and dense_resource attributes are not supported")
    read = _dense if scanner.accept("dense") else _array if scanner.accept("array") else _scalar
    codes, (shape, format, position) = read(scanner)
    if scanner.position < len(text):
        scanner.expected("the end of the attribute")
    if (size := math.prod(shape)) > max_elements:
        scanner.fail(f"{size} elements are more than max_elements={max_elements}", position)
    result = np.full(size, codes, np.uint8).view(format.dtype).reshape(shape)
    return result[()] if read is _scalar else result


def _scalar(scanner: Scanner) -> _Attribute:
    """`2.0 : f8E5M2`"""
    start, numbers = scanner.position, Numbers(scanner)
    format = _typed_number(scanner, numbers)
    return _Attribute(numbers.codes(format), ShapedType((), format, start))


def _array(scanner: Scanner) -> _Attribute:
    """`array<f8E5M2: 1.0, 2.0>`, after its keyword."""
    scanner.expect("<")
    start, numbers = scanner.position, Numbers(scanner)
    if (format := element_type(scanner)).bits != 8:
        scanner.fail("array<...> takes only types of whole bytes: use dense<...>", start)
    if scanner.accept(":"):
        numbers.read()
        while scanner.accept(","):
            numbers.read()
    scanner.expect(">")
    codes = numbers.codes(format)
    return _Attribute(codes, ShapedType(codes.shape, format, start))


def _dense(scanner: Scanner) -> _Attribute:
    """`dense<...> : tensor<2xf8E5M2>`, after its keyword."""
    scanner.expect("<")
    if scanner.sees(CONTAINERS):
        return _dense_with_type_first(scanner)
    if scanner.sees('"'):
        return _dense_with_blob(scanner)
    start, numbers = scanner.position, Numbers(scanner)
    found = None if scanner.sees(">") else _nested(scanner, numbers.read)
    type = _closing_type(scanner)
    if found is None and 0 not in type.shape:
        scanner.fail(f"there are no elements, and the type has {math.prod(type.shape)}", start)
    if found and found != type.shape:
        scanner.fail(f"the lists have shape {found}, and the type has {type.shape}", start)
    return _Attribute(numbers.codes(type.format), type)


def _dense_with_blob(scanner: Scanner) -> _Attribute:
    """`dense<"0x3C40"> : tensor<2xf8E5M2>`. Narrower codes take the low bits of a byte each."""
    start, data = scanner.position, blob(scanner)
    type = _closing_type(scanner)
    if data.size not in (1, size := math.prod(type.shape)):
        scanner.fail(f"the blob has {data.size} bytes, and needs {size}, or 1 for a splat", start)
    return _Attribute(data & np.uint8(2**type.format.bits - 1), type)


def _dense_with_type_first(scanner: Scanner) -> _Attribute:
    """`dense<tensor<2xf8E5M2> : [1.0 : f8E5M2, 2.0 : f8E5M2]>`"""
    type, numbers = shaped_type(scanner), Numbers(scanner)

    def element() -> None:
        start = scanner.position
        if _typed_number(scanner, numbers) != type.format:
            scanner.fail(f"this element's type must be {type.format.name_in('mlir')}", start)

    scanner.expect(":")
    start, found = scanner.position, _nested(scanner, element)
    # In this form alone, an empty list stands for all the dimensions inside it.
    if found and found != (type.shape[: len(found)] if 0 in found else type.shape):
        scanner.fail(f"the lists have shape {found}, and the type has {type.shape}", start)
    scanner.expect(">")
    return _Attribute(numbers.codes(type.format), type)


def _typed_number(scanner: Scanner, numbers: Numbers) -> Format:
    numbers.read()
    scanner.expect(":", "':' and a type")
    return element_type(scanner)


def _closing_type(scanner: Scanner) -> ShapedType:
    scanner.expect(">")
    scanner.expect(":", "':' and a type")
    return shaped_type(scanner)


def _nested(scanner: Scanner, element: Callable[[], None], depth: int = 0) -> Shape:
    """Reads an element or nested lists of them, and gives their shape."""
    start = scanner.position
    if not scanner.accept("["):
        element()
        return ()
    if depth == MAX_RANK:
        scanner.fail(f"lists nest at most {MAX_RANK} deep", start)
    if scanner.accept("]"):
        return (0,)
    count, first = 1, _nested(scanner, element, depth + 1)
    while scanner.accept(","):
        start = scanner.position
        if (shape := _nested(scanner, element, depth + 1)) != first:
            scanner.fail(f"this item has shape {shape}, and the first has {first}", start)
        count += 1
    scanner.expect("]", "',' or ']'")
    return (count, *first)
