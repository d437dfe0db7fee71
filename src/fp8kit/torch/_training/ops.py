"""The two ops of which a training step is made: quantizing an operand, and a product.

Quantizing is an op of its own so that a compiler shares it between layers with one input, such as
attention's query, key and value. Compilers never recompute a custom op, so they save its codes for
the backward pass, and no wide tensor. An output that is not wanted is empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, torch_internals
from fp8kit._backends.native import strips
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import Delay, Parts
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training import history
from fp8kit.torch._training.operands import (
    GRADIENT,
    INPUT,
    WEIGHT,
    Quantizer,
    Unquantized,
    quantizers,
)

# Each product's two roles, and for each whether the sum runs over its first axis.
OUTPUT, OF_INPUT, OF_WEIGHT = range(3)
_FACTORS = (
    ((INPUT, False), (WEIGHT, False)),
    ((GRADIENT, False), (WEIGHT, True)),
    ((GRADIENT, True), (INPUT, True)),
)

_PLAIN = Tensor, nn.Parameter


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
    role: int,
    by_rows: bool,
    by_columns: bool,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    earlier: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x's data and scales by rows, the same by columns, and with `peaks` its amax.

    Where one copy serves both ways, it is given by rows alone. With a history's handle, the
    gradient's amax is recorded, along with the `earlier` ones of the input and the weight.
    """
    if handle is not None:  # a compiled model is captured without running the layer's own check
        history.refuse_capture(x)
    matrix, quantizer = adopt(flattened(x)), quantizers(recipe)[role]
    rows, columns = quantizer.allocate(matrix.array, by_rows, by_columns)
    amax, delay = _amax_for(x, peaks), None
    if peaks is not None:
        peak = peaks[role : role + 1].to(x.device)
        delay = Delay(peak, history.is_filled(handle, peaks, role), amax)
    ways = rows and quantizer.parts(*rows, False), columns and quantizer.parts(*columns, True)
    seed = None if seeds is None else seeds[role]
    quantizer.fill(matrix, seed, ways, delay)
    if handle is not None and role == INPUT:
        history.join_outer_pass(handle)
    elif handle is not None and role == GRADIENT:
        history.record(handle, (*earlier, amax))
    return *(rows or empty_pair(x)), *(columns or empty_pair(x)), amax


@quantize_operand.op.register_fake
def _(
    x: Tensor, recipe: str, role: int, by_rows: bool, by_columns: bool, *state: Any
) -> tuple[Tensor, ...]:
    rows, columns = quantizers(recipe)[role].allocate(flattened(x), by_rows, by_columns)
    return *(rows or empty_pair(x)), *(columns or empty_pair(x)), _amax_for(x, state[1])


def _amax_for(x: Tensor, peaks: Tensor | None) -> Tensor:
    return x.new_empty(int(peaks is not None), dtype=torch.float32)


def empty_pair(like: Tensor) -> tuple[Tensor, Tensor]:
    """What stands for data and scales that are not wanted."""
    return like.new_empty(0), like.new_empty(0)


@Op
def multiply_operands(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    recipe: str,
    which: int,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """The `OUTPUT`, `OF_INPUT` or `OF_WEIGHT` product of two results of `quantize_operand`."""
    known, ((a_role, a_by_columns), (b_role, b_by_columns)) = quantizers(recipe), _FACTORS[which]
    # Both factors have K as their last axis.
    left = _factor(known[a_role], a, a_scale, a_by_columns, transposed=a_by_columns)
    right = _factor(known[b_role], b, b_scale, b_by_columns, transposed=b_by_columns)
    backend, matrix = backend_for(left.data), (left.data.array.shape[0], right.data.array.shape[0])
    if backend is NATIVE and (sums := strips.multiply_tensors(left, right)) is not None:
        product: Tensor = (sums if bias is None else sums.add_(bias.detach().float())).to(dtype)
    else:
        right = _factor(known[b_role], b, b_scale, b_by_columns, transposed=not b_by_columns)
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
    depth = a[0] if which == OF_WEIGHT else a[1]
    return 2 * depth * math.prod(out_shape)


def _factor(
    quantizer: Quantizer | Unquantized,
    data: Tensor,
    scale: Tensor,
    by_columns: bool,
    transposed: bool,
) -> Parts:
    if transposed:
        return quantizer.parts(data.T, scale.T, not by_columns)
    return quantizer.parts(data, scale, by_columns)
