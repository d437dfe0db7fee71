"""The two ops of which a training step is made: quantizing an operand, and a product.

Quantizing is an op of its own so that a compiler shares it between layers with one input, such as
attention's query, key and value. Compilers never recompute a custom op, so they save its codes for
the backward pass, and no wide tensor. An output that is not wanted is empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Size, Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, torch_internals
from fp8kit._backends.native import strips
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Parts
from fp8kit._spec.recipe import ROLES, Role
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training.delayed import delay_for
from fp8kit.torch._training.history import history_of, refuse_capture
from fp8kit.torch._training.operands import Codes, Copies, Quantizer, Unquantized, quantizers

# By a module's key, the functions of `watch` that are shown each matrix and its quantized form.
OBSERVERS: dict[str, list[Callable[[Role, Tensor, Parts], None]]] = {}


class _Factor(NamedTuple):
    role: Role
    by_columns: bool  # whether the product sums over the matrix's first axis


_FACTORS = {
    "output": (_Factor("input", False), _Factor("weight", False)),
    "input_gradient": (_Factor("gradient", False), _Factor("weight", True)),
    "weight_gradient": (_Factor("gradient", True), _Factor("input", True)),
}

_PLAIN = Tensor, nn.Parameter


def watch_key_of(module: nn.Module) -> str:
    """A module's key in `OBSERVERS`, or "" outside `watch`. A copy of a module has another."""
    return str(id(module)) if getattr(module, "_is_watched", False) else ""


def flattened(x: Tensor) -> Tensor:
    """x as a matrix with a row for each token."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Op:
    """An op whose kernels run on torch's threads. Eager calls skip the slow dispatcher."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._run = run = on_torch_threads(compute)
        self.op = torch.library.custom_op(f"fp8kit::{compute.__name__}", run, mutates_args=())
        self._op_name = compute.__name__

    def register_flops(self, formula: Callable[..., int]) -> None:
        """Tell `FlopCounterMode` the op's cost. The formula gets shapes in place of tensors."""
        register_flop_formula(getattr(torch.ops.fp8kit, self._op_name))(formula)

    def __call__(self, x: Tensor, *others: Any) -> Any:
        if torch_internals.in_forward_mode():  # compiled, an op would give tangents of zero
            raise TypeError("an FP8 Linear has no forward-mode derivative")
        traced = (
            torch.compiler.is_dynamo_compiling()
            or torch_internals.dispatch_mode_count()
            or torch_internals.dynamo_frame_hook()
        )
        return (self.op if traced or type(x) not in _PLAIN or x.is_meta else self._run)(x, *others)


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
    """`passes.quantize` in the flat form of an op. It gives the `Copies`, and then x's amax."""
    if handle is not None and training:  # compiled code does not run the layer's own check
        refuse_capture(x)
    role, history = cast(Role, role), history_of(handle)
    matrix, quantizer = adopt(flattened(x)), quantizers(recipe)[role]
    copies, amax = quantizer.allocate(matrix.array, by_rows, by_columns), _amax_for(x, peaks)
    delay = None if peaks is None else delay_for(x, role, peaks, history, training, amax)
    quantizer.fill(matrix, None if seeds is None else seeds[ROLES.index(role)], copies, delay)
    if history and training and role == "gradient":
        history.record((*forward_amax, amax))
    for observe in OBSERVERS.get(watch_key, ()):
        for copy, is_columns in (copies.rows, False), (copies.columns, True):
            if copy:
                observe(role, matrix.array, quantizer.parts(*copy, is_columns))
    return _flat(copies, amax)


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
    return _flat(copies, _amax_for(x, peaks))


def _amax_for(x: Tensor, peaks: Tensor | None) -> Tensor:
    return x.new_empty(int(peaks is not None), dtype=torch.float32)


def _flat(copies: Copies, amax: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows = copies.rows or Codes(amax.new_empty(0), amax.new_empty(0))
    columns = copies.columns or Codes(amax.new_empty(0), amax.new_empty(0))
    return *rows, *columns, amax


@Op
def multiply_operands(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    recipe: str,
    which: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """One of the products in `_FACTORS`, from two results of `quantize_operand`."""
    known, (first, second) = quantizers(recipe), _FACTORS[which]
    left = _parts(known[first.role], a, a_scale, first.by_columns, k_last=True)
    backend, sums = backend_for(left.data), None
    if backend is NATIVE:
        right = _parts(known[second.role], b, b_scale, second.by_columns, k_last=True)
        sums = strips.multiply_tensors(left, right)
    if sums is not None:
        product: Tensor = (sums if bias is None else sums.add_(bias.detach().float())).to(dtype)
    else:
        right = _parts(known[second.role], b, b_scale, second.by_columns, k_last=False)
        matrix = left.data.array.shape[0], right.data.array.shape[1]
        addend, result = None if bias is None else adopt(bias), str(dtype).removeprefix("torch.")
        product = backend.matmul(left, right, matrix, "native", None, addend, result)
    # Autograd would forbid changing a view in place.
    return product if len(shape) == 2 else product.resize_(*shape)


@multiply_operands.op.register_fake
def _(a: Tensor, *others: Any) -> Tensor:
    return a.new_empty(others[-2], dtype=others[-1])


@multiply_operands.register_flops
def _(a: Size, *others: Any, out_shape: Size) -> int:
    which = others[-3]
    depth = a[0] if which == "weight_gradient" else a[1]
    return 2 * depth * math.prod(out_shape)


def _parts(
    quantizer: Quantizer | Unquantized, data: Tensor, scale: Tensor, by_columns: bool, k_last: bool
) -> Parts:
    """A factor, transposed if need be so that K, the axis of the sum, is its last or its first."""
    if by_columns == k_last:
        return quantizer.parts(data.T, scale.T, not by_columns)
    return quantizer.parts(data, scale, by_columns)
