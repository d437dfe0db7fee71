"""The differentiable scaled product, which every kind of FP8 layer calls."""

from typing import Any

import torch
from torch import Tensor

from fp8kit._backends.libraries import torch_internals
from fp8kit._spec.recipe import ROLES, Recipe
from fp8kit.torch._training import exported
from fp8kit.torch._training.grouped import grouped
from fp8kit.torch._training.history import History, refuse_capture, require_unbatched
from fp8kit.torch._training.ops import flattened
from fp8kit.torch._training.passes import Saved, backward_pass, forward_pass
from fp8kit.torch._training.quantizing import Scaling


def scaled_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    history: History | None = None,
    *,
    training: bool = True,
    sharded: bool = False,
    watch_key: str = "",
    weight_amax: Tensor | None = None,
    input_amax: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, with quantized operands in this product and in both gradients'.

    Args:
        history: Where delayed scales come from. Without one, they come from the tensors at hand.
        training: Whether the backward pass advances the history.
        sharded: Save the wide weight and quantize it again in the backward pass. FSDP frees that
            one in between, whereas a quantized copy would stay in memory, unsharded.
        watch_key: The key under which `watch` observes the operands, if it does.
        weight_amax: As in `Scaling`.
        input_amax: As in `Scaling`.
    """
    if x.is_nested or x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        found = "a nested tensor" if x.is_nested else tuple(x.shape)
        raise RuntimeError(f"the input must have shape (..., {weight.shape[-1]}); got {found}")
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and x.device != tensor.device:
            raise RuntimeError(f"the input is on {x.device} and the {name} on {tensor.device}")
    peaks = handle = None
    if history is not None:
        if torch_internals.in_func_transform():
            require_unbatched(x)
        if x.is_cuda and not torch.compiler.is_compiling():
            refuse_capture(x)
            history.follow(x)
        peaks, handle = history.peaks, history.handle
    scaling = scaling_for(recipe, x, peaks, handle, training, watch_key, weight_amax, input_amax)
    return with_autograd(x, weight, bias, scaling, sharded)


def scaling_for(recipe: Recipe, x: Tensor, *fields: Any, **named: Any) -> Scaling:
    """A call's `Scaling`. The gradient's seed is drawn now too, so checkpointing repeats it."""
    roles = recipe._stochastic_roles
    seeds = torch.randint(2**63 - 1, (len(ROLES),), device=x.device) if roles else None
    return Scaling(recipe._key, roles, seeds, *fields, **named)


def with_autograd(
    x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, sharded: bool
) -> Tensor:
    """The two passes, joined by torch's autograd. Thunder's executor replaces this function."""
    dtype = result_dtype(x, weight)
    if torch.compiler.is_exporting():
        return exported.forward(x, weight, bias, scaling, dtype)
    if torch_internals.in_func_transform():
        return _as_one_group(x, weight, bias, scaling, dtype)
    wanted = [
        torch.is_grad_enabled() and each is not None and each.requires_grad
        for each in (x, weight, bias)
    ]
    output: Tensor = _Product.apply(x, weight, bias, scaling, dtype, *wanted, sharded)  # type: ignore[no-untyped-call]
    return output


def _as_one_group(
    x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, dtype: torch.dtype
) -> Tensor:
    """The same product in the form that `torch.func` can transform, which saves wide operands."""
    rows = flattened(x)
    ends = torch.full((1,), rows.shape[0], device="cpu")
    sums = grouped(rows, weight[None], ends, scaling, torch.float32)
    output = (sums if bias is None else sums + bias.float()).to(dtype)
    return output.reshape(*x.shape[:-1], weight.shape[0])


def result_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """`output_dtype` under the present autocast."""
    device, autocast = x.device.type, None
    if device != "meta" and torch.is_autocast_enabled(device):
        autocast = torch.get_autocast_dtype(device)
    return output_dtype(x.dtype, weight.dtype, autocast)


def output_dtype(x: torch.dtype, weight: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype that `nn.Linear` gives. Autocast changes only this, not what is quantized."""
    if autocast is not None and x.is_floating_point and torch.float64 not in (x, weight):
        return autocast
    if x != weight:
        raise RuntimeError(f"the input is {x} and the weight {weight}: use one dtype")
    return x


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: Scaling,
        dtype: torch.dtype,
        needs_x_grad: bool,
        needs_weight_grad: bool,
        needs_bias_grad: bool,
        sharded: bool,
    ) -> Any:
        output, saved = forward_pass(
            x, weight, bias, scaling, dtype, needs_x_grad, needs_weight_grad, sharded
        )
        # Compiled autograd fails on a tensor that is kept in any other way.
        state = scaling.seeds, scaling.peaks, scaling.handle, scaling.weight_amax
        ctx.save_for_backward(*saved, *state)
        ctx.scaling = scaling.recipe, scaling.stochastic_roles, scaling.training, scaling.watch_key
        ctx.settings = x.dtype, weight.dtype, needs_bias_grad
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():  # `once_differentiable` can give zeros instead of an error
            raise RuntimeError("an FP8 Linear has no second derivative: drop create_graph=True")
        *saved, seeds, peaks, handle, weight_amax = ctx.saved_tensors
        recipe, roles, training, watch_key = ctx.scaling
        scaling = Scaling(recipe, roles, seeds, peaks, handle, training, watch_key, weight_amax)
        return *backward_pass(gradient, Saved(*saved), scaling, *ctx.settings), *[None] * 6
