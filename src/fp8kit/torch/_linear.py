"""`Linear`: `nn.Linear` with FP8 operands in all three products."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries import torch_internals
from fp8kit.torch import _products
from fp8kit.torch._history import History, Ledger
from fp8kit.torch._recipe import ROLES, Recipe, RecipeLike, recipe_of

# Seeds for stochastic rounding, and a history's peaks and handle.
State = tuple[Tensor | None, Tensor | None, Tensor | None]


class Linear(nn.Linear):
    """`nn.Linear`, whose output and both gradients are products of quantized matrices.

    Parameters stay wide, and the bias and its gradient are not quantized. Sums are `"native"`.
    Inf or NaN in a block makes NaN of every result that the block enters. With delayed scaling on
    several ranks, `convert` the whole model, so that its layers share one collective.

    >>> layer = Linear(2, 1, bias=False, recipe="mxfp8")
    >>> _ = nn.init.ones_(layer.weight)
    >>> layer(torch.tensor([1.0, 0.3])).item()
    1.3125
    """

    __module__ = "fp8kit.torch"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "current",
    ) -> None:
        known = recipe_of(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._follow(known, Ledger())

    @property
    def recipe(self) -> Recipe:
        """How the layer quantizes. `convert` changes it."""
        return self._recipe

    def _follow(self, recipe: Recipe, ledger: Ledger) -> None:
        self._recipe = recipe
        self._history = History(ledger, recipe.history) if recipe.history else None

    def forward(self, input: Tensor) -> Tensor:
        weight, history = self.weight, self._history
        if input.is_nested or input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
            found = "a nested tensor" if input.is_nested else tuple(input.shape)
            raise RuntimeError(f"the input must have shape (..., {weight.shape[-1]}); got {found}")
        if input.device != weight.device:
            raise RuntimeError(f"the input is on {input.device} and the weight on {weight.device}")
        seeds = peaks = handle = None
        # Drawn here for the backward pass too, where activation checkpointing restores the state.
        if "stochastic" in self._recipe._roundings:
            seeds = torch.randint(2**63 - 1, (len(ROLES),), device=input.device)
        if history is not None:
            peaks, handle = history.peaks, history.handle if self.training else None
        # FSDP frees a weight until the backward pass. A quantized copy would stay, whole.
        sharded = torch_internals.is_sharded(self)
        return product(input, weight, self.bias, (seeds, peaks, handle), self._recipe._key, sharded)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe._label()}"


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: State, recipe: str, sharded: bool
) -> Tensor:
    """The two passes, joined by torch's autograd. Thunder's executor replaces this function."""
    if torch_internals.in_func_transform():
        raise TypeError("an FP8 Linear does not work inside vmap or another torch.func transform")
    device, autocast = x.device.type, None
    if device != "meta" and torch.is_autocast_enabled(device):
        autocast = torch.get_autocast_dtype(device)
    dtype = output_dtype(x.dtype, weight.dtype, autocast)
    wanted = [
        torch.is_grad_enabled() and each is not None and each.requires_grad
        for each in (x, weight, bias)
    ]
    settings = recipe, dtype, *wanted, sharded
    output: Tensor = _Linear.apply(x, weight, bias, *state, settings)  # type: ignore[no-untyped-call]
    return output


def output_dtype(x: torch.dtype, weight: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """That of `nn.Linear`. Under autocast, operands are still quantized from their own type."""
    if autocast is not None and x.is_floating_point and torch.float64 not in (x, weight):
        return autocast
    if x != weight:
        raise RuntimeError(f"the input is {x} and the weight {weight}: use one dtype")
    return x


def forward_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: State,
    recipe: str,
    dtype: torch.dtype,
    for_x: bool,
    for_weight: bool,
    sharded: bool,
) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and the tensors that `backward_pass` needs for the gradients asked for."""
    seeds, peaks, handle = state
    output, *saved, amax = _products.linear(
        x, weight, bias, recipe, *state, dtype, for_weight, for_x and not sharded
    )
    inputs = saved[:2] if for_weight else [None, None]
    weights = ([weight, None] if sharded else saved[2:]) if for_x else [None, None]
    return output, (*inputs, *weights, seeds, peaks, None if handle is None else amax, handle)


def backward_pass(
    gradient: Tensor,
    saved: tuple[Any, ...],
    recipe: str,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight and the bias. The last is at least float32."""
    x, x_scale, weight, weight_scale, *state = saved
    of_x, of_weight = _products.linear_backward(
        gradient, x, x_scale, weight, weight_scale, recipe, *state, x_dtype, weight_dtype
    )
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return (
        None if weight is None else of_x,
        None if x is None else of_weight,
        _products.flattened(gradient).sum(0, dtype=wide) if for_bias else None,
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        seeds: Tensor | None,
        peaks: Tensor | None,
        handle: Tensor | None,
        settings: tuple[Any, ...],
    ) -> Any:
        recipe, dtype, for_x, for_weight, for_bias, sharded = settings
        output, saved = forward_pass(
            x, weight, bias, (seeds, peaks, handle), recipe, dtype, for_x, for_weight, sharded
        )
        ctx.save_for_backward(*saved)
        ctx.settings = recipe, x.dtype, weight.dtype, for_bias
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():  # `once_differentiable` would let some come out as zero
            raise RuntimeError("an FP8 Linear has no second derivative: drop create_graph=True")
        return *backward_pass(gradient, ctx.saved_tensors, *ctx.settings), *[None] * 4
