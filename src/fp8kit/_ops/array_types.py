"""Annotations that tell a type checker that a verb returns the kind of array that it was given."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:  # defaults need Python 3.13 at run time
    import typing_extensions

    # The type of a result. Only tensors decide it, so all other input gives a NumPy array.
    Kind = typing_extensions.TypeVar("Kind", covariant=True, default=npt.NDArray[Any])
    # The type of the arrays in a `ScaledArray`.
    Held = typing_extensions.TypeVar("Held", covariant=True, default=Any)
else:
    Kind, Held = TypeVar("Kind", covariant=True), TypeVar("Held", covariant=True)


class Tensor(Protocol[Kind]):
    """A torch or JAX array, described so that neither package has to be installed."""

    def ravel(self) -> Kind:
        """Its type names the library's base class, even for a subclass such as `nn.Parameter`."""


ArrayLike: TypeAlias = Tensor[Kind] | npt.NDArray[Any] | np.generic | Sequence[Any] | float
