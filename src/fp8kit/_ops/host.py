"""Arrays of any library and device, as NumPy arrays on the host."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends import packing
from fp8kit._backends.libraries import adopt
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.casts import decode
from fp8kit._ops.scaled_array import ScaledArray, require_scaled
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scale_type


class HostArray(NamedTuple):
    """The bits of an array as unsigned words, and the type that they hold."""

    words: npt.NDArray[Any]
    element: Element

    def values(self, dtype: type[np.floating[Any]]) -> npt.NDArray[Any]:
        """The numbers that the words stand for, rounded to `dtype`."""
        if isinstance(self.element, Format):
            return np.asarray(decode(self.words, self.element, dtype=dtype))
        with np.errstate(invalid="ignore", over="ignore"):
            return self.words.view(NUMPY.dtype(self.element)).astype(dtype)


def to_host(x: Any) -> HostArray:
    """An array's bits, which are copied only from a device or from another byte order."""
    array, element, library = adopt(x)
    memory = library.host(array.detach().cpu() if library.name == "torch" else array)
    words = np.dtype(f"u{memory.itemsize}")
    stored = words if memory.dtype.isnative else words.newbyteorder()
    return HostArray(memory.view(stored).astype(words, copy=False), element)


class HostParts(NamedTuple):
    """A `ScaledArray` with a byte for each element, and its scales as they are stored."""

    data: HostArray
    scale: HostArray
    tensor_scale: HostArray | None


def parts_to_host(x: ScaledArray) -> HostParts:
    """Each part has its own type, even if it is held as codes."""
    require_scaled(x)
    codes = to_host(x.data).words
    if x.scheme.packed:
        codes = packing.unpack(codes, geometry.packed_axis(x.scheme))
    return HostParts(
        HostArray(codes, x.scheme.format),
        HostArray(to_host(x.scale).words, scale_type(x.scheme).element),
        None if x.tensor_scale is None else to_host(x.tensor_scale),
    )
