"""`ScaledArray`: elements and their scales."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NoReturn

from fp8kit._backends.libraries import adopt, describe
from fp8kit._backends.protocol import Array, Operand, Parts
from fp8kit._ops.arguments import require_same_device, storage_of
from fp8kit._ops.array_types import Held
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, SchemeLike, Shape, scale_type, scheme_of

# The attributes of a `ScaledArray` that are arrays, and so the leaves of its pytrees.
ARRAYS = ("data", "scale")

# Run whenever a `ScaledArray` is made, to register the class with a framework imported since.
CREATION_HOOKS: list[Callable[[], None]] = []


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class ScaledArray(Generic[Held]):
    """An array held as `element * scale`, with one scale for each block of the scheme.

    `quantize` makes one, and `dequantize` gives its values. It has no arithmetic of its own.

    Args:
        data: The elements, in the format's dtype or as uint8 codes. `.data` has the format's dtype
            where both ml_dtypes and the array library have one.
        scale: Of the data's library and rank, with `ceil(size / block)` entries along each axis, in
            the scheme's `scale_format`. e8m0fnu scales may be given as uint8 codes, and a lone
            scale without axes.
        scheme: A `Scheme`, or a preset's name.

    >>> import numpy as np
    >>> codes, scales = np.zeros((4, 64), "uint8"), np.full((4, 2), 127, "uint8")
    >>> ScaledArray(codes, scales, "mxfp8").T.scale.shape
    (2, 4)
    """

    __module__ = "fp8kit"
    __array_ufunc__ = None

    data: Held
    scale: Held
    scheme: Scheme

    def __init__(self, data: Held, scale: Array, scheme: SchemeLike) -> None:
        scheme = scheme_of(scheme)
        elements, scales = describe(data), describe(scale)
        if scales.library is not elements.library:
            libraries = f"{elements.library.name} and {scales.library.name}"
            raise TypeError(f"data and scale must belong to one array library; got {libraries}")
        require_same_device("scale", scales, elements)
        shape, found = tuple(elements.array.shape), tuple(scales.array.shape)
        if found == () and set(geometry.scale_shape(scheme, shape)) == {1}:
            scales = scales._replace(array=scales.array.reshape((1,) * len(shape)))
        _require_fit(elements.array, scales.array, scheme)
        data = _holding("data", elements, scheme.format)
        _fill(self, data, _holding("scale", scales, scale_type(scheme).element), scheme)

    @staticmethod
    def _unchecked(data: Array, scale: Array, scheme: Scheme) -> ScaledArray:
        """Skip the checks: for arrays that are known to fit, and for a pytree's placeholders."""
        return _fill(object.__new__(ScaledArray), data, scale, scheme)

    @property
    def shape(self: ScaledArray) -> Shape:
        """The data's shape."""
        return tuple(self.data.shape)

    @property
    def nbytes(self: ScaledArray) -> int:
        """The size of the data and the scales together."""
        return int(self.data.nbytes + self.scale.nbytes)

    @property
    def T(self) -> ScaledArray[Held]:  # noqa: N802
        """A view with the axes of the data, the scales and the block reversed."""
        return self._reordered(lambda axes: axes[::-1])

    @property
    def mT(self) -> ScaledArray[Held]:  # noqa: N802
        """A view with the last two axes swapped."""
        if len(self.shape) < 2:
            raise ValueError(f"mT needs at least two axes; the shape is {self.shape}")
        return self._reordered(lambda axes: (*axes[:-2], axes[-1], axes[-2]))

    def _reordered(self, reorder: Callable[[Shape], Shape]) -> ScaledArray:
        require_scaled(self)
        rank, library = len(self.shape), describe(self.data).library
        axes = reorder(tuple(range(rank)))
        data, scale = library.permute(self.data, axes), library.permute(self.scale, axes)
        return ScaledArray._unchecked(data, scale, scheme=geometry.permuted(self.scheme, axes))

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape"):  # a pytree's leaves can be anything
            return f"ScaledArray({self.data!r}, {self.scale!r}, {self.scheme!r})"
        return f"ScaledArray(shape={self.shape}, scheme={self.scheme!r})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a ScaledArray is not converted implicitly: use fp8kit.dequantize()")

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError("a ScaledArray has no @ operator: use fp8kit.matmul()")

    __rmatmul__ = __matmul__

    def __reduce__(self) -> tuple[Any, ...]:
        # As codes, because torch cannot unpickle its own FP8 tensors.
        data, scale = map(_as_codes, (self.data, self.scale))
        require_scaled(self)
        return ScaledArray, (data, scale, self.scheme)


def parts_of(scaled: ScaledArray) -> Parts:
    """Check a `ScaledArray`, and return it in the form that back ends take."""
    require_scaled(scaled)
    array, _, library = adopt(scaled.data)
    scheme = scaled.scheme
    return Parts(Operand(array, scheme.format, library), adopt(scaled.scale).array, scheme)


def require_scaled(x: object) -> None:
    """Raise unless this is a `ScaledArray` whose shapes still fit, after a pytree's changes."""
    if not isinstance(x, ScaledArray):
        raise TypeError(
            f"dequantize takes a ScaledArray; got {type(x).__name__}. "
            "For an array without scales, use cast(x, 'float32')"
        )
    if (structure := getattr(x, "_structure", None)) is None:
        return
    try:
        _require_fit(x.data, x.scale, x.scheme)
        pairs = zip(
            geometry.partial_blocks(x.scheme, x.shape), structure.partial_blocks, strict=False
        )
        if any(now not in (0, before) for now, before in pairs):
            raise ValueError(f"blocks of {x.scheme.block} have moved in data of shape {x.shape}")
    except ValueError as error:
        raise ValueError(
            f"{error}: map a ScaledArray over leading axes, and split or join it at whole blocks"
        ) from None


def _require_fit(data: Array, scale: Array, scheme: Scheme) -> None:
    shape, found = tuple(data.shape), tuple(scale.shape)
    if found != geometry.scale_shape(scheme, shape):
        raise ValueError(
            f"data of shape {shape} with block {scheme.block} needs a scale of shape "
            f"{geometry.scale_shape(scheme, shape)}; got {found}"
        )


def _fill(scaled: ScaledArray, data: Array, scale: Array, scheme: Scheme) -> ScaledArray:
    object.__setattr__(scaled, "data", data)
    object.__setattr__(scaled, "scale", scale)
    object.__setattr__(scaled, "scheme", scheme)
    for hook in CREATION_HOOKS:
        hook()
    return scaled


def _holding(option: str, operand: Operand, element: Element) -> Array:
    """The array, viewed as `element` is stored in its library. Raises if it holds another type."""
    array, found, library = operand
    if isinstance(element, Format) and found in (element, "uint8"):
        if (storage := storage_of(element, library)) == found:
            return array
        return library.view(array, storage)
    if found != element:
        also = " or uint8 codes" if isinstance(element, Format) else ""
        raise TypeError(f"the scheme says that {option} holds {element}{also}; got {found}")
    return array


def _as_codes(array: Array) -> Array:
    _, element, library = describe(array)
    return library.view(array, "uint8") if isinstance(element, Format) else array
