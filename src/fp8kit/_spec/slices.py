"""What an index picks of a scaled array's data, and of its scales."""

import dataclasses
import operator
from typing import Any

from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, Shape


def split(index: Any, shape: Shape, scheme: Scheme) -> tuple[Any, Any, Scheme]:
    """The index into the data, that into the scales, and the result's scheme."""
    packed_axis = len(shape) + geometry.packed_axis(scheme) if scheme.packed else None
    of_data: list[int | slice] = []
    of_scale: list[int | slice] = []
    kept = []
    axes = zip(
        _one_for_each_axis(index, len(shape)),
        shape,
        geometry.block_at_rank(scheme, len(shape)),
        strict=True,
    )
    for axis, (part, length, size) in enumerate(axes):
        is_packed, is_whole = axis == packed_axis, size == -1 or (size >= length and size > 1)
        if not isinstance(part, slice):
            if not -length <= part < length:
                raise IndexError(
                    f"index {part} is out of range for axis {axis}, of length {length}"
                )
            if is_packed or not (size == 1 or is_whole):
                raise IndexError(
                    f"index {part} cuts a block of axis {axis}: use a slice of whole blocks"
                )
            of_data.append(part)
            of_scale.append(0 if is_whole else part)
            continue
        kept.append(size)
        start, stop, step = part.indices(length)
        if size != 1 and not (is_whole and not is_packed):
            stop, unit = max(start, stop), 2 if is_whole else size
            if step != 1 or (start < stop and (start % unit or (stop % unit and stop != length))):
                raise IndexError(
                    f"a slice of axis {axis} must start and stop at multiples of {unit}, with no "
                    f"step; got {start}:{stop}:{step}. Use dequantize() for any other part"
                )
        count = len(range(start, stop, step))
        of_data.append(slice(start // 2, start // 2 + count // 2) if is_packed else part)
        first = 0 if is_whole else start // size
        blocks = 1 if size == -1 else -(-count // size)
        of_scale.append(part if size == 1 else slice(first, first + blocks))
    if scheme.block is not None and len(kept) < len(shape):
        scheme = dataclasses.replace(scheme, block=tuple(kept) or None)
    return (*of_data, ...), (*of_scale, ...), scheme


def _one_for_each_axis(index: Any, rank: int) -> list[int | slice]:
    parts = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, part in enumerate(parts) if part is Ellipsis]
    if len(gaps) > 1 or len(parts) - len(gaps) > rank:
        raise IndexError(f"too many indices for a ScaledArray with {rank} axes")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (rank - len(parts) + len(gaps))
    for part in parts:
        is_integer = hasattr(part, "__index__") and not getattr(part, "ndim", 0)
        is_mask = isinstance(part, bool) or "bool" in str(getattr(part, "dtype", ""))
        if is_mask or not (is_integer or isinstance(part, slice)):
            raise IndexError(
                f"a ScaledArray takes integers, slices and ...; got {type(part).__name__}"
            )
    return [part if isinstance(part, slice) else operator.index(part) for part in parts]
