"""`ScaledArray`: elements and their scales."""

from __future__ import annotations

import copyreg
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, NoReturn

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, describe
from fp8kit._backends.protocol import Array, Operand, Parts
from fp8kit._ops.arguments import require_same_device, storage_of
from fp8kit._ops.array_types import Held
from fp8kit._spec import geometry, slices
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, SchemeLike, Shape, scale_type, scheme_of

# Run whenever a `ScaledArray` is made, to register the class with a framework imported since.
CREATION_HOOKS: list[Callable[[], None]] = []


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class ScaledArray(Generic[Held]):
    """An array held as `element * scale`, with one scale for each block of the scheme.

    `quantize` makes one, and `dequantize` gives its values. It has no arithmetic of its own.

    Args:
        data: The elements, in the format's dtype or as uint8 codes. `.data` has the format's dtype
            where both ml_dtypes and the array library have one. Packed data is uint8, and half as
            long along the block's axis.
        scale: Of the data's library and rank, with `ceil(size / block)` entries along each axis, in
            the scheme's `scale_format`. e8m0fnu scales may be given as uint8 codes, and a lone
            scale without axes.
        scheme: A `Scheme`, or a preset's name.
        tensor_scale: If the scheme has one, a float32 by which every scale is multiplied.

    >>> import numpy as np
    >>> codes, scales = np.zeros((4, 64), "uint8"), np.full((4, 2), 127, "uint8")
    >>> ScaledArray(codes, scales, "mxfp8").T.scale.shape
    (2, 4)
    """

    __module__ = "fp8kit"
    __array_ufunc__ = None
    __iter__ = None

    data: Held
    scale: Held
    scheme: Scheme
    tensor_scale: Held | None

    def __init__(
        self, data: Held, scale: Array, scheme: SchemeLike, *, tensor_scale: Array | None = None
    ) -> None:
        scheme = scheme_of(scheme)
        elements, scales = describe(data), describe(scale)
        if scales.library is not elements.library:
            libraries = f"{elements.library.name} and {scales.library.name}"
            raise TypeError(f"data and scale must belong to one array library; got {libraries}")
        require_same_device("scale", scales, elements)
        shape = geometry.element_shape(scheme, elements.array.shape)
        found = tuple(scales.array.shape)
        if found == () and set(geometry.scale_shape(scheme, shape)) == {1}:
            scales = scales._replace(array=scales.array.reshape((1,) * len(shape)))
        _require_fit(elements.array, scales.array, scheme)
        data = _holding(
            "packed data" if scheme.packed else "data",
            elements,
            "uint8" if scheme.packed else scheme.format,
        )
        scale = _holding("scale", scales, scale_type(scheme).element)
        _fill(self, data, scale, scheme, _tensor_scale(tensor_scale, elements, scheme))

    @staticmethod
    def _unchecked(
        data: Array, scale: Array, scheme: Scheme, tensor_scale: Array | None = None
    ) -> ScaledArray:
        """Skip the checks: for arrays that are known to fit, and for a pytree's placeholders."""
        return _fill(object.__new__(ScaledArray), data, scale, scheme, tensor_scale)

    @property
    def shape(self: ScaledArray) -> Shape:
        """The shape of the elements. Packed data holds two in each byte."""
        return geometry.element_shape(self.scheme, self.data.shape)

    @property
    def nbytes(self: ScaledArray) -> int:
        """The size of the data and the scales together."""
        return sum(int(getattr(self, name).nbytes) for name in array_names(self.scheme))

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
        scheme = geometry.permuted(self.scheme, axes)
        return ScaledArray._unchecked(data, scale, scheme, self.tensor_scale)

    def __getitem__(self: ScaledArray, index: Any) -> ScaledArray[Held]:
        """A view of whole blocks, by integers, slices and `...`.

        Cutting a block raises `IndexError`. Along an axis that one scale covers, any part can be
        taken.

        >>> from fp8kit import quantize
        >>> quantize([[1.0] * 64] * 4, "nvfp4")[1:3, 16:].shape
        (2, 48)
        """
        require_scaled(self)
        of_data, of_scale, scheme = slices.split(index, self.shape, self.scheme)
        return ScaledArray._unchecked(
            self.data[of_data], self.scale[of_scale], scheme, self.tensor_scale
        )

    def to(self: ScaledArray, device: Any) -> ScaledArray[Held]:
        """The same array on another device, named as its array library names one."""
        require_scaled(self)
        move = describe(self.data).library.move
        arrays = {name: move(getattr(self, name), device) for name in array_names(self.scheme)}
        return ScaledArray._unchecked(**arrays, scheme=self.scheme)

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape"):  # a pytree's leaves can be anything
            return f"ScaledArray({self.data!r}, {self.scale!r}, {self.scheme!r})"
        return f"ScaledArray(shape={self.shape}, scheme={self.scheme!r})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a ScaledArray is not converted implicitly: use fp8kit.dequantize(), .data or .scale"
        )

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError("a ScaledArray has no @ operator: use fp8kit.matmul()")

    __rmatmul__ = __matmul__

    def __reduce__(self) -> tuple[Any, ...]:
        # As codes, because torch cannot unpickle its own FP8 tensors.
        data, scale = map(_as_codes, (self.data, self.scale))
        require_scaled(self)
        if self.tensor_scale is None:
            return ScaledArray, (data, scale, self.scheme)
        # A call cannot be pickled with a keyword, so `__setstate__` makes it.
        return copyreg.__newobj__, (ScaledArray,), (data, scale, self.scheme, self.tensor_scale)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, Any, Scheme, Any]) -> None:
        ScaledArray.__init__(self, *state[:3], tensor_scale=state[3])


def array_names(scheme: Scheme) -> tuple[str, ...]:
    """The attributes of a `ScaledArray` that are arrays, and so the leaves of its pytrees."""
    return ("data", "scale", "tensor_scale") if scheme.tensor_scale else ("data", "scale")


def parts_of(scaled: ScaledArray) -> Parts:
    """Check a `ScaledArray`, and return it in the form that back ends take."""
    require_scaled(scaled)
    array, _, library = adopt(scaled.data)
    scheme, whole = scaled.scheme, scaled.tensor_scale
    whole = None if whole is None else adopt(whole).array
    return Parts(Operand(array, scheme.format, library), adopt(scaled.scale).array, scheme, whole)


def require_scaled(x: object) -> None:
    """Raise unless this is a `ScaledArray` whose shapes still fit, after a pytree's changes."""
    if not isinstance(x, ScaledArray):
        raise TypeError(
            f"dequantize takes a ScaledArray; got {type(x).__name__}. "
            "For an array without scales, use cast(x, 'float32')"
        )
    if (structure := getattr(x, "_structure", None)) is None:
        return
    if x.tensor_scale is not None and x.tensor_scale.shape:
        raise ValueError(
            f"a ScaledArray has one tensor scale, and this stack has {x.tensor_scale.shape}: "
            "use it under jax.vmap or jax.lax.scan, which take one at a time"
        )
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
    shape, found = geometry.element_shape(scheme, data.shape), tuple(scale.shape)
    if found != geometry.scale_shape(scheme, shape):
        raise ValueError(
            f"data of shape {shape} with block {scheme.block} needs a scale of shape "
            f"{geometry.scale_shape(scheme, shape)}; got {found}"
        )


def _tensor_scale(given: Any, data: Operand, scheme: Scheme) -> Array | None:
    if (given is not None) != scheme.tensor_scale:
        raise ValueError(f"{scheme!r} {'needs a' if given is None else 'has no'} tensor_scale")
    if given is None:
        return None
    if isinstance(given, int | float):
        return backend_for(data).round_scales(adopt(given), Scheme(), (), data)
    found = describe(given)
    if (
        found.library is not data.library
        or found.element != "float32"
        or math.prod(found.array.shape) != 1
    ):
        raise TypeError(
            f"tensor_scale must be a number, or one float32 in a {data.library.name} array"
        )
    require_same_device("tensor_scale", found, data)
    return found.array.reshape(())


def _fill(
    scaled: ScaledArray, data: Array, scale: Array, scheme: Scheme, tensor_scale: Array | None
) -> ScaledArray:
    object.__setattr__(scaled, "tensor_scale", tensor_scale)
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
