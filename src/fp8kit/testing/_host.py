"""Arrays of any library and device, as NumPy arrays on the host."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.casts import decode
from fp8kit._ops.scaled_array import ScaledArray, parts_of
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


def parts_to_host(x: ScaledArray) -> tuple[HostArray, HostArray]:
    """The elements and the scales, in the types of the plain scheme, even if held as codes."""
    parts = parts_of(x)
    data, scale, scheme, _ = backend_for(parts.data).plain(parts)
    assert scheme is not None
    return (
        HostArray(to_host(data.array).words, scheme.format),
        HostArray(to_host(scale).words, scale_type(scheme).element),
    )
