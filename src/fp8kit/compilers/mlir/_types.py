"""Reads element types and shaped types."""

import math
import re
import sys
from typing import NamedTuple

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape
from fp8kit._spec.spellings import SPELLINGS
from fp8kit.compilers.mlir._scanner import Scanner

CONTAINERS = ("tensor", "vector", "memref")
MAX_RANK = 64  # NumPy's

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")
_DIGITS = re.compile(r"[0-9]+")


class ShapedType(NamedTuple):
    shape: Shape
    format: Format
    position: int


def element_type(scanner: Scanner) -> Format:
    start, names = scanner.position, SPELLINGS["mlir"].values()
    if (name := scanner.take(_IDENTIFIER)) not in names:
        scanner.expected(f"a float type of at most 8 bits ({', '.join(names)})", start)
    return Format.of(name)


def shaped_type(scanner: Scanner) -> ShapedType:
    start = scanner.position
    if (container := scanner.take(_IDENTIFIER)) not in CONTAINERS:
        scanner.expected("'tensor', 'vector' or 'memref'", start)
    scanner.expect("<")
    shape: list[int] = []
    while (size := _dimension(scanner, container)) is not None:
        shape.append(size)
        if len(shape) > MAX_RANK:
            scanner.fail(f"an array has at most {MAX_RANK} dimensions", start)
    if math.prod(filter(None, shape)) > sys.maxsize:  # NumPy asks this of empty arrays too
        scanner.fail("this shape is too large for an array", start)
    format = element_type(scanner)
    # MLIR lets a tensor's encoding be left out after its comma.
    if scanner.accept(",") and not (container == "tensor" and scanner.sees(">")):
        scanner.fail("encodings, layouts and memory spaces are not supported")
    scanner.expect(">")
    return ShapedType(tuple(shape), format, start)


def _dimension(scanner: Scanner, container: str) -> int | None:
    """One size with its `x`, or None at the element type."""
    start = scanner.position
    if scanner.sees(("?", "*")):
        scanner.fail("the shape must be static")
    scalable = container == "vector" and scanner.accept("[")
    if not (digits := scanner.take(_DIGITS)):
        return scanner.expected("a size") if scalable else None
    if len(digits := digits.lstrip("0")) > len(str(sys.maxsize)):
        scanner.fail("this size is too large for an array", start)
    if container == "vector" and not digits:
        scanner.fail("a vector's sizes must be positive", start)
    if scalable:
        scanner.expect("]")
    scanner.expect("x")
    return int(digits or 0)
