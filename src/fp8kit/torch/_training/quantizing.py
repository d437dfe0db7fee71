"""How a layer quantizes an operand, in eager mode and as an op.

It is an op of its own so that a compiler shares it between layers with one input, such as
attention's query, key and value. Compilers never recompute a custom op, so they save its codes for
the backward pass, and no wide tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Parts
from fp8kit._spec.recipe import ROLES, Role, recipe_from_key
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training.delayed import delay_for
from fp8kit.torch._training.history import history_of, refuse_capture
from fp8kit.torch._training.operands import Codes, Copies, quantizers
from fp8kit.torch._training.ops import Op, flattened, is_traced

# By `str(id(module))`, the functions of `watch` that are shown each matrix and its quantized form.
OBSERVERS: dict[str, list[Callable[[Role, Tensor, Parts], None]]] = {}


def watch_key_of(module: nn.Module) -> str:
    """A module's key in `OBSERVERS`, or "" outside `watch`. A copy of a module has another.

    The attribute makes Thunder trace again. It alone would outlast `watch` in a copy made there.
    """
    return str(id(module)) if getattr(module, "_is_watched", False) and OBSERVERS else ""


class Scaling(NamedTuple):
    """How one call of a layer quantizes its operands.

    Attributes:
        recipe: The recipe's key.
        stochastic_roles: The roles that round stochastically.
        seeds: One for each of `ROLES`, if there is such a role.
        peaks: Under delayed scaling, those of the layer's `History`.
        handle: That history's handle. Without it, nothing is recorded.
        training: Whether the layer is in training mode.
        watch_key: Under `watch`, the layer's key in `OBSERVERS`.
    """

    recipe: str
    stochastic_roles: tuple[Role, ...]
    seeds: Tensor | None
    peaks: Tensor | None = None
    handle: Tensor | None = None
    training: bool = True
    watch_key: str = ""

    @staticmethod
    def from_key(recipe: str, *fields: Any, **named: Any) -> "Scaling":
        """The record, without being told the stochastic roles. Dynamo cannot trace this."""
        return Scaling(recipe, recipe_from_key(recipe)._stochastic_roles, *fields, **named)


class Quantized(NamedTuple):
    """An operand by rows and by columns, and its amax.

    A copy means nothing unless it was asked for, and the amax unless scaling is delayed.
    """

    rows: Codes
    columns: Codes
    amax: Tensor | None


def quantize(
    x: Tensor,
    role: Role,
    scaling: Scaling,
    by_rows: bool,
    by_columns: bool,
    forward_amax: Sequence[Any] = (),
) -> Quantized:
    """Quantize an operand for a product that sums along its rows, along its columns, or both.

    A gradient's amax is recorded in the history, with the input's and weight's `forward_amax`.
    """
    rows: Any
    if is_traced(x):
        # A compiler shares an input's op between layers only if all of its arguments are the same.
        seeds = scaling.seeds if role in scaling.stochastic_roles else None
        state = seeds, scaling.peaks, scaling.handle, scaling.training, scaling.watch_key
        data, scale, column_data, column_scale, amax = quantize_operand.op(
            x, scaling.recipe, role, by_rows, by_columns, *state, forward_amax
        )
        rows = Codes(data, scale)
        columns = Codes(column_data, column_scale) if column_data.dim() == 2 else None
    else:
        (rows, columns), amax = _compute(x, role, scaling, by_rows, by_columns, forward_amax)
    return Quantized(rows, columns or rows, amax)


@on_torch_threads
def _compute(
    x: Tensor,
    role: Role,
    scaling: Scaling,
    by_rows: bool,
    by_columns: bool,
    forward_amax: Sequence[Tensor],
) -> tuple[Copies, Tensor | None]:
    matrix, quantizer = adopt(flattened(x)), quantizers(scaling.recipe)[role]
    copies = quantizer.allocate(matrix.array, by_rows, by_columns)
    history = delay = seed = None
    if scaling.peaks is not None:
        history = history_of(scaling.handle)
        delay = delay_for(x, role, scaling.peaks, history, scaling.training)
    if scaling.seeds is not None and role in scaling.stochastic_roles:
        seed = scaling.seeds[ROLES.index(role)]
    quantizer.fill(matrix, seed, copies, delay)
    if history and delay and scaling.training and role == "gradient":
        history.record((*forward_amax, delay.amax))
    for observe in OBSERVERS.get(scaling.watch_key, ()):
        for copy, is_columns in (copies.rows, False), (copies.columns, True):
            if copy:
                observe(role, matrix.array, quantizer.parts(*copy, is_columns))
    return copies, delay.amax if delay else None


@Op
def quantize_operand(
    x: Tensor,
    recipe: str,
    role: str,
    by_rows: bool,
    by_columns: bool,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    training: bool,
    watch_key: str,
    forward_amax: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`quantize` as an op. It gives the `Copies` and the amax, with empty tensors for None."""
    if handle is not None and training:  # compiled code does not run the layer's own check
        refuse_capture(x)
    scaling = Scaling.from_key(recipe, seeds, peaks, handle, training, watch_key)
    return _flat(x, *_compute(x, cast(Role, role), scaling, by_rows, by_columns, forward_amax))


@quantize_operand.op.register_fake
def _(
    x: Tensor,
    recipe: str,
    role: str,
    by_rows: bool,
    by_columns: bool,
    seeds: Tensor | None,
    peaks: Tensor | None,
    *others: Any,
) -> tuple[Tensor, ...]:
    copies = quantizers(recipe)[role].allocate(flattened(x), by_rows, by_columns)
    return _flat(x, copies, None if peaks is None else x.new_empty(1, dtype=torch.float32))


def _flat(
    x: Tensor, copies: Copies, amax: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, columns = (copy or Codes(x.new_empty(0), x.new_empty(0)) for copy in copies)
    return *rows, *columns, x.new_empty(0, dtype=torch.float32) if amax is None else amax
