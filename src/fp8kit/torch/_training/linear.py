"""`Linear`: `nn.Linear` with FP8 operands in all three products."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries import torch_internals
from fp8kit._spec.recipe import Recipe, RecipeLike, recipe_of
from fp8kit.torch._training import staleness, tensor_parallel, tensor_scales
from fp8kit.torch._training.history import History, HistoryGroup
from fp8kit.torch._training.product import scaled_product
from fp8kit.torch._training.quantizing import watch_key_of
from fp8kit.torch._training.tensor_scales import TensorScales


class Linear(torch_internals.LoadingModule, nn.Linear):
    """`nn.Linear`, whose output and both gradients are products of quantized matrices.

    Parameters stay wide, and the bias and its gradient are not quantized. The products
    are summed as by `fp8kit.matmul` with `accumulator="native"`: in float32 on a CPU, and on
    tensor cores on a GPU.
    Inf or NaN in a block makes NaN of every result that the block enters. With delayed scaling on
    several ranks, `convert` the whole model, so that its layers share one collective.

    >>> layer = Linear(2, 1, bias=False, recipe="mxfp8")
    >>> _ = nn.init.ones_(layer.weight)
    >>> layer(torch.tensor([1.0, 0.3])).item()
    1.3125
    """

    __module__ = "fp8kit.torch"
    _persistent: bool | None = None  # None until `state_dict` has hooks for the history
    _is_watched = False
    _tensor_scales: TensorScales | None = None  # only for a recipe whose weights have one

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
        self._set_recipe(known, HistoryGroup())

    @property
    def recipe(self) -> Recipe:
        """How the layer quantizes. `convert` changes it."""
        return self._recipe

    def _set_recipe(self, recipe: Recipe, group: HistoryGroup) -> None:
        # Stored pickles have these two attributes.
        self._recipe = recipe
        self._history = History(group, recipe.history) if recipe.history else None
        if self._history:
            self._history.follow(self.weight)
        tensor_scales.leave(self)
        if tensor_scales.has_scaled_weights(recipe):
            self._tensor_scales = TensorScales(tensor_scales.has_scaled_inputs(recipe))

    def forward(self, input: Tensor) -> Tensor:
        if tensor_parallel.is_distributed(weight := self.weight):
            return tensor_parallel.linear(input, weight, self.bias, self._product)
        return self._product(input, weight, self.bias)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        scales = self._tensor_scales
        return scaled_product(
            x,
            weight,
            bias,
            self._recipe,
            self._history,
            training=self.training,
            sharded=torch_internals.is_sharded(self),
            watch_key=watch_key_of(self),
            weight_amax=None if scales is None else scales.weight_amax(self.weight),
            input_amax=None if scales is None else scales.input_record(x),
        )

    def _before_loading(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if self._history:
            staleness.note_tensors(self._history.group, self, state, prefix, *others)
        if self._tensor_scales and f"{prefix}weight" in state:
            self._tensor_scales.forget_inputs()

    @property
    def amax_history(self) -> Tensor | None:
        """What delayed scaling remembers, as in `scaling_state`."""
        return self._history.amax if self._history else None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe._label()}"
