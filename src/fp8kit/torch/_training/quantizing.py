"""How a layer quantizes an operand, in eager mode and as an op.

It is an op of its own so that a compiler shares it between layers with one input, such as
attention's query, key and value. Compilers never recompute a custom op, so they save its codes for
the backward pass, and no wide tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Parts
from fp8kit._spec.recipe import ROLES, Role, hadamard_size, recipe_from_key
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training import hadamard
from fp8kit.torch._training.delayed import delay_for
from fp8kit.torch._training.history import history_of, refuse_capture, require_unbatched
from fp8kit.torch._training.operands import Codes, Copies, quantizers
from fp8kit.torch._training.ops import Op, flattened, is_traced
from fp8kit.torch._training.tensor_scales import record_input

# A function of `watch`. It is shown a matrix, its quantized form, and whether that is by columns.
Observer = Callable[[Role, Tensor, Parts, bool], None]
OBSERVERS: dict[str, list[Observer]] = {}  # by `str(id(module))`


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
        weight_amax: What the weight's tensor scale must cover, if other layers share that scale.
        input_amax: Where the input's largest magnitude is recorded, as in `TensorScales`.
    """

    recipe: str
    stochastic_roles: tuple[Role, ...]
    seeds: Tensor | None
    peaks: Tensor | None = None
    handle: Tensor | None = None
    training: bool = True
    watch_key: str = ""
    weight_amax: Tensor | None = None
    input_amax: Tensor | None = None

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
    forward_amax: tuple[Any, Any] = (None, None),
) -> Quantized:
    """Quantize an operand for a product that sums along its rows, along its columns, or both.

    A gradient's amax is recorded in the history, with the input's and weight's `forward_amax`.
    """
    rows: Any
    if is_traced(x):
        if scaling.peaks is not None and not torch.compiler.is_compiling():
            require_unbatched(x)
        # A compiler shares an input's op between layers only if all of its arguments are the same.
        seeds = scaling.seeds if role in scaling.stochastic_roles else None
        state = seeds, scaling.peaks, scaling.handle, scaling.training, scaling.watch_key
        shared = (
            scaling.weight_amax if role == "weight" else None,
            scaling.input_amax if role == "input" else None,
        )
        data, scale, column_data, column_scale, amax = quantize_operand.op(
            x, scaling.recipe, role, by_rows, by_columns, *state, *shared, *forward_amax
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
    forward_amax: tuple[Any, Any],
) -> tuple[Copies, Tensor | None]:
    matrix, quantizer = adopt(flattened(x)), quantizers(scaling.recipe)[role]
    size = _hadamard_size(scaling.recipe, role) if by_columns else 0
    copies = quantizer.allocate(matrix.array, by_rows, by_columns and not size)
    history = delay = seed = None
    if scaling.peaks is not None:
        history = history_of(scaling.handle)
        delay = delay_for(x, role, scaling.peaks, history, scaling.training)
    if scaling.seeds is not None and role in scaling.stochastic_roles:
        seed = scaling.seeds[ROLES.index(role)]
    quantizer.fill(matrix, seed, copies, delay, scaling.weight_amax if role == "weight" else None)
    originals = [matrix.array] * 2
    if size:  # no history knows the transformed matrix, so its scales come from itself
        originals[1] = mixed = hadamard.transformed(matrix.array, size)
        quantizer.fill(adopt(mixed), seed, own := quantizer.allocate(mixed, False, True))
        copies = Copies(copies.rows, own.columns)
    if role == "input" and scaling.input_amax is not None:
        record_input(scaling.input_amax, x, is_learning=by_columns)
    if history and delay and scaling.training and role == "gradient":
        history.record((*forward_amax, delay.amax))
    for observe in OBSERVERS.get(scaling.watch_key, ()):
        for copy, original, is_columns in zip(copies, originals, (False, True), strict=True):
            if copy:
                observe(role, original, quantizer.parts(*copy, is_columns), is_columns)
    return copies, delay.amax if delay else None


@functools.lru_cache(maxsize=256)
def _hadamard_size(recipe: str, role: str) -> int:
    """That of the transform which an operand gets before it is quantized by columns, or 0."""
    return 0 if role == "weight" else hadamard_size(recipe_from_key(recipe))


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
    weight_amax: Tensor | None = None,
    input_amax: Tensor | None = None,
    forward_input_amax: Tensor | None = None,
    forward_weight_amax: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`quantize` as an op. It gives the `Copies` and the amax, with empty tensors for None."""
    if handle is not None and training:  # compiled code does not run the layer's own check
        refuse_capture(x)
    state = seeds, peaks, handle, training, watch_key, weight_amax, input_amax
    scaling, forward_amax = (
        Scaling.from_key(recipe, *state),
        (forward_input_amax, forward_weight_amax),
    )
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
    matrix, allocate = flattened(x), quantizers(recipe)[role].allocate
    copies = allocate(matrix, by_rows, by_columns)
    if by_columns and (size := _hadamard_size(recipe, role)):
        copies = Copies(copies.rows, allocate(hadamard.room_for(matrix, size), False, True).columns)
    return _flat(x, copies, None if peaks is None else x.new_empty(1, dtype=torch.float32))


def _flat(
    x: Tensor, copies: Copies, amax: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, columns = (copy or Codes(x.new_empty(0), x.new_empty(0)) for copy in copies)
    return *rows, *columns, x.new_empty(0, dtype=torch.float32) if amax is None else amax
