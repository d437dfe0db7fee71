"""What the ops of a training step have in common, and the op for its three products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, torch_internals
from fp8kit._backends.protocol import Parts
from fp8kit._bridges.torch_func import map_by_loop
from fp8kit._spec.recipe import Role
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training.operands import Quantizer, Unquantized, quantizers


class _Factor(NamedTuple):
    role: Role
    by_columns: bool  # whether the product sums over the matrix's first axis


_FACTORS = {
    "output": (_Factor("input", False), _Factor("weight", False)),
    "input_gradient": (_Factor("gradient", False), _Factor("weight", True)),
    "weight_gradient": (_Factor("gradient", True), _Factor("input", True)),
}

_PLAIN = Tensor, nn.Parameter


def is_traced(x: Tensor) -> bool:
    """Whether a call must go through its op, for a compiler, a transform or a tensor subclass."""
    if torch_internals.in_forward_mode():  # compiled, an op would give tangents of zero
        raise TypeError("an FP8 Linear has no forward-mode derivative")
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch_internals.dispatch_mode_count()
        or torch_internals.dynamo_frame_hook()
        or type(x) not in _PLAIN
        or x.is_meta
        or torch_internals.is_batched(x)
    )


def flattened(x: Tensor) -> Tensor:
    """x as a matrix with a row for each token."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Op:
    """An op whose kernels run on torch's threads. Eager calls skip the slow dispatcher."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._run = run = on_torch_threads(compute)
        self.op = torch.library.custom_op(f"fp8kit::{compute.__name__}", run, mutates_args=())
        self.op.register_vmap(functools.partial(map_by_loop, self.op))
        self._op_name = compute.__name__

    def register_flops(self, formula: Callable[..., int]) -> None:
        """Tell `FlopCounterMode` the op's cost. The formula gets shapes in place of tensors."""
        register_flop_formula(getattr(torch.ops.fp8kit, self._op_name))(formula)

    def __call__(self, x: Tensor, *others: Any) -> Any:
        return (self.op if is_traced(x) else self._run)(x, *others)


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
    """One of the products in `_FACTORS`, from two quantized operands."""
    known, (first, second) = quantizers(recipe), _FACTORS[which]
    left = _parts(known[first.role], a, a_scale, first.by_columns, k_last=True)
    right = _parts(known[second.role], b, b_scale, second.by_columns, k_last=False)
    addend = None if bias is None else adopt(bias.detach())
    multiply = backend_for(left.data).prepare(right)
    product: Tensor = multiply(left, addend, str(dtype).removeprefix("torch."))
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
