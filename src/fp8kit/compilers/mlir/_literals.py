"""Reads numbers and hex blobs, and gives them the codes that MLIR gives them."""

import array
import re

import numpy as np
import numpy.typing as npt

from fp8kit._ops.casts import encode
from fp8kit._spec.format import Format
from fp8kit.compilers.mlir._scanner import Scanner

Codes = npt.NDArray[np.uint8]

_NUMBER = re.compile(r"0x[0-9A-Fa-f]+|[0-9]+\.[0-9]*(?:[Ee][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[0-9]+")
_BLOB = re.compile(r'"0x[0-9A-Fa-f]*')


class Numbers:
    """The numbers of one attribute, kept unconverted until the type after them has been read."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._values = array.array("d")
        self._written_codes = array.array("h")  # -1 for a decimal
        self._first_with_width: dict[int, int] = {}  # positions of hex codes
        self._first_minus: int | None = None

    def read(self) -> None:
        scanner, start = self._scanner, self._scanner.position
        if (negative := scanner.accept("-")) and self._first_minus is None:
            self._first_minus = start
        if not (number := scanner.take(_NUMBER)):
            if scanner.take(_INTEGER):
                scanner.fail("a decimal needs a point, as in 2.0 or 1.0e-3", start)
            scanner.expected("a decimal such as 2.0, or a code such as 0x7F")
        if number.startswith("0x"):
            if negative:
                scanner.fail("a hex code takes no minus sign", start)
            code = min(int(number, 16), 256)
            self._first_with_width.setdefault(code.bit_length(), start)
            self._values.append(0)
            self._written_codes.append(code)
        else:
            self._values.append(-float(number) if negative else float(number))
            self._written_codes.append(-1)

    def codes(self, format: Format) -> Codes:
        name = format.name_in("mlir")
        if format.zero and not format.signed and self._first_minus is not None:
            self._scanner.fail(f"{name} has no sign", self._first_minus)
        for width, position in self._first_with_width.items():
            if width > format.bits:
                self._scanner.fail(f"the codes of {name} have {format.bits} bits", position)
        written = np.asarray(self._written_codes)
        rounded = _round_as_mlir(np.asarray(self._values), format)
        return np.where(written < 0, rounded, written.astype(np.uint8))


def _round_as_mlir(values: npt.NDArray[np.float64], format: Format) -> Codes:
    """MLIR rounds a decimal twice: to float64, as `float` has done, and then to its type."""
    if not format.zero:
        # LLVM sets a sign bit that the type does not have, unless the value underflows.
        magnitudes: Codes = encode(np.maximum(np.abs(values), format.smallest_normal), format)
        return np.where(values < -format.smallest_normal / 2, magnitudes | 0x80, magnitudes)
    if format.nan is None:
        # LLVM makes a NaN of Inf even here, and the bits of that NaN are those of zero.
        values = np.where(np.isinf(values), np.copysign(0, values), values)
    codes: Codes = encode(values, format)
    return codes


def blob(scanner: Scanner) -> Codes:
    """The bytes of a quoted hex string."""
    start = scanner.position
    if not (opening := scanner.take(_BLOB)):
        scanner.expected("'0x' at the start of the string", start + 1)
    end = start + len(opening)
    if not scanner.text.startswith('"', end):
        scanner.expected("a hex digit or '\"'", end)
    digits = opening.removeprefix('"0x')
    if len(digits) % 2:
        scanner.fail("a hex blob needs two digits for each byte", start)
    scanner.expect('"')
    return np.frombuffer(bytes.fromhex(digits), np.uint8)
