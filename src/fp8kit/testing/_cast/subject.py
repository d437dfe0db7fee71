"""The function under audit: calling it, and reading what it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._ops.host import to_host
from fp8kit._spec.elements import FLOATS, INTEGERS, Element
from fp8kit._spec.format import Format

Floats = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]

# Long arrays are a multiple of this, for kernels that take only whole blocks.
_BLOCK = 256


class RefusedError(Exception):
    """The function raised, or returned nothing that can be judged."""


def call_guarded(function: Callable[[Any], Any], x: npt.NDArray[Any]) -> Any:
    """The function's result. Whatever it raises becomes a `RefusedError` of one line."""
    try:
        return function(x)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RefusedError(f"{type(error).__name__}: {reason}") from error


class Results(NamedTuple):
    """What the function returned."""

    values: Floats
    no_code: Mask  # integers that are no code of the format
    element: Element


class AuditedCast(NamedTuple):
    """The function under audit, and the format that it is meant to give."""

    function: Callable[[npt.NDArray[Any]], Any]
    format: Format

    def call(self, x: npt.NDArray[Any]) -> Results:
        """The results for one flat array."""
        stored = call_guarded(lambda copy: to_host(self.function(copy)), x.copy())
        words, element = stored.words.ravel(), stored.element
        if words.size != x.size:
            raise RefusedError(f"it returned {words.size} results for {x.size} inputs")
        if element in FLOATS:
            return Results(stored.values(np.float64).ravel(), np.zeros(x.size, bool), element)
        if element != self.format and element not in INTEGERS:
            raise RefusedError(f"it returned {element}, not {self.format}, codes or floats")
        no_code = words >= len(self.format.values)
        values = np.where(no_code, np.nan, self.format.values[np.where(no_code, 0, words)])
        return Results(values, no_code, element)

    def call_shuffled(self, x: npt.NDArray[Any]) -> Results:
        """As `call`, but shuffled and padded, so that each input takes a kernel's vector path."""
        order = np.random.default_rng(0).permutation(x.size)
        values, no_code, element = self.call(x[np.resize(order, x.size + -x.size % _BLOCK)])
        back = np.argsort(order)
        return Results(values[back], no_code[back], element)
