"""MX scales that are stored in a wide floating-point type, seen as the usual exponent bytes."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fp8kit.checkpoint._files import FileTensor, RawArray, Source, numbers
from fp8kit.checkpoint._files.tiles import spans

_SMALLEST = np.float32(2.0**-127).view(np.uint32)  # byte 0, which is subnormal in float32


def are_exact(source: Source, scale: FileTensor) -> bool:
    """Whether `as_bytes` keeps every value. NaN and Inf pass, to be reported as NaN."""
    known: dict[FileTensor, bool] = source.facts.setdefault("exact exponents", {})
    if scale not in known:
        pieces = (_bits(scale, *span) for span in spans(scale.size))
        known[scale] = scale.element != "float64" and all(map(_are_exact, pieces))
    return known[scale]


def as_bytes(scale: FileTensor) -> FileTensor:
    """The biased exponent of each scale."""
    return scale._replace(element="uint8", nbytes=scale.size, offset=0, view=_Exponents(scale))


def _bits(scale: FileTensor, start: int, count: int) -> npt.NDArray[np.uint32]:
    words = scale.read(start, count)
    return numbers.widen(words, scale.element, purpose="exponents").view(np.uint32)


def _are_exact(bits: npt.NDArray[np.uint32]) -> bool:
    is_power = (bits & 0x807FFFFF == 0) & (bits != 0)  # no sign, and no fraction
    return bool((is_power | (bits == _SMALLEST) | (bits >> 23 & 0xFF == 0xFF)).all())


@dataclass(frozen=True)
class _Exponents:
    stored: FileTensor
    width = 1  # each scale is a row, so any run of them can be read

    def rows(self, first: int, count: int) -> RawArray:
        return (_bits(self.stored, first, count) >> 23).astype(np.uint8)
