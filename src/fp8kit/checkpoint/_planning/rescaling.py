"""A model whose factors have moved between its tensors, while it computes the same."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fp8kit._spec.elements import Element
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._planning.computed import Floats, Values, Wide, as_tensor
from fp8kit.checkpoint._planning.origin import Origin

_MARK = "fp8kit_rescaled"  # in each shard's metadata, which later commands carry over


class Factors(NamedTuple):
    """What a tensor's rows and columns are multiplied by. A vector has only columns.

    Attributes:
        offset: What the model adds to the tensor before it uses it, as Gemma's norms add 1.
    """

    rows: Floats | None = None
    columns: Floats | None = None
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class _Rescaled:
    values: Values
    factors: Factors

    def rows(self, first: int, count: int) -> Floats:
        (rows, columns, offset), values = self.factors, self.values.rows(first, count)
        with np.errstate(over="ignore", invalid="ignore"):  # the writer refuses NaN and Inf
            if offset:
                values += offset
            if rows is not None:
                values *= rows[first : first + count, None]
            if columns is not None:
                values *= columns
        return values - offset if offset else values


def rescaled_source(
    model: Source, factors: Mapping[str, Factors], element: Element | None = None
) -> Source:
    """The model with these tensors multiplied, and rounded to `element` or else their own type."""
    changed = {
        name: as_tensor(_Rescaled(Wide(tensor), each), tensor, element or tensor.element)
        for name, each in factors.items()
        for tensor in [model.tensors[name]]
    }
    shards = {path: metadata | {_MARK: "true"} for path, metadata in model.shards.items()}
    return dataclasses.replace(model, tensors=model.tensors | changed, shards=shards)


def is_rescaled(model: Source) -> bool:
    """Whether it is a rescaled result, or was made from one."""
    return any(_MARK in metadata for metadata in model.shards.values())


def rescaled_origin(origin: Origin, factors: Mapping[str, Factors]) -> Origin:
    """The same for the parts of the weights into which an adapter is merged."""

    def rescaled(parts: Mapping[str, Values]) -> dict[str, Values]:
        return {n: _Rescaled(x, factors[n]) if n in factors else x for n, x in parts.items()}

    adapter = origin.adapter._replace(updates=rescaled(origin.adapter.updates))
    return origin._replace(before=rescaled(origin.before), adapter=adapter, is_rescaled=True)
