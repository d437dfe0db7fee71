"""Arrays to and from the text of MLIR attributes, with no MLIR installed."""

from fp8kit.compilers.mlir._parser import from_attribute
from fp8kit.compilers.mlir._printer import to_attribute
from fp8kit.compilers.mlir._scanner import ParseError

__all__ = ["ParseError", "from_attribute", "to_attribute"]
