"""A linear layer's three products, as one op for each pass.

Whole passes are ops so that no compiler can choose to save a wide tensor for the backward pass.
Exported programs hold these schemas, so they never change. An output that is not needed is empty.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit._ops.matmul import matmul
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._ops.torch_ops import empty_scaled
from fp8kit._spec.reference import block_scale
from fp8kit._spec.scheme import Scheme
from fp8kit.torch._history import record
from fp8kit.torch._recipe import Recipe, recipe_from_key

_INPUT, _WEIGHT, _GRADIENT = range(3)

_delayed_scale = functools.lru_cache(maxsize=4096)(lambda peak, scheme: block_scale([peak], scheme))


def flattened(x: Tensor) -> Tensor:
    """A row for each token."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _by_columns(scheme: Scheme) -> Scheme:
    """For a product that sums over a matrix's first axis."""
    return scheme._permuted((1, 0))


class _Matrix:
    """One of the layer's three, quantized on demand for a product along either axis."""

    def __init__(self, x: Tensor, role: int, step: "_Step") -> None:
        self._x, self._scheme = flattened(x), step.recipe._schemes[role]
        self._rounding = step.recipe._roundings[role]
        self._seed = None
        if step.seeds is not None and self._rounding == "stochastic":
            self._seed = step.seeds[role]
        self._peak = 0.0 if step.peaks is None else step.peaks.tolist()[role]
        self._quantized: dict[Scheme, ScaledArray] = {}

    @functools.cached_property
    def amax(self) -> Tensor:
        if not self._x.numel():
            return self._x.new_zeros((), dtype=torch.float32)
        low, high = torch.aminmax(self._x)
        return torch.maximum(-low, high).float()

    def rows(self) -> ScaledArray:
        return self._in(self._scheme)

    def columns(self) -> ScaledArray:
        return self._in(_by_columns(self._scheme))

    def _in(self, scheme: Scheme) -> ScaledArray:
        if scheme not in self._quantized:  # a square block serves both products
            self._quantized[scheme] = quantize(
                self._x, scheme, scale=self._scale(), rounding=self._rounding, seed=self._seed
            )
        return self._quantized[scheme]

    def _scale(self) -> float | Tensor | None:
        """The history's. Inf and NaN get a NaN scale, since a format may have neither."""
        if not self._peak:
            return None
        scale: float = _delayed_scale(self._peak, self._scheme)
        if self._x.is_cpu:
            return scale if math.isfinite(self.amax) else None
        return self.amax * 0 + scale


class _Step(NamedTuple):
    recipe: Recipe
    seeds: Tensor | None
    peaks: Tensor | None


@torch.library.custom_op("fp8kit::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; x's and the weight's data and scales for the backward pass; and their amax."""
    step = _Step(recipe_from_key(recipe), seeds, peaks)
    inputs, weights = _Matrix(x, _INPUT, step), _Matrix(weight, _WEIGHT, step)
    output = matmul(inputs.rows(), weights.rows().T, bias=bias, dtype=dtype)
    output.resize_(*x.shape[:-1], len(weight))  # autograd would forbid changing a view in place

    def saved(matrix: _Matrix, wanted: bool) -> tuple[Tensor, Tensor]:
        return (matrix.columns().data, matrix.columns().scale) if wanted else _nothing(x)

    amax = x.new_empty(0) if peaks is None else torch.stack([inputs.amax, weights.amax])
    return output, *saved(inputs, save_x), *saved(weights, save_weight), amax


@linear.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, ...]:
    known = recipe_from_key(recipe)
    return (
        x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype),
        *(empty_scaled(flattened(x), _by_columns(known.input)._key) if save_x else _nothing(x)),
        *(empty_scaled(weight, _by_columns(known.weight)._key) if save_weight else _nothing(x)),
        x.new_empty(0) if peaks is None else x.new_empty(2, dtype=torch.float32),
    )


@torch.library.custom_op("fp8kit::linear_backward", mutates_args=())
def linear_backward(
    gradient: Tensor,
    x: Tensor | None,
    x_scale: Tensor | None,
    weight: Tensor | None,
    weight_scale: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    amax: Tensor | None,
    handle: Tensor | None,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight, each if the other has been saved.

    A weight without scales has yet to be quantized. With a handle, the step enters that history.
    """
    step = _Step(recipe_from_key(recipe), seeds, peaks)
    gradients = _Matrix(gradient, _GRADIENT, step)
    of_x, of_weight = _nothing(gradient)
    if weight is not None:
        if weight_scale is None:
            weights = _Matrix(weight, _WEIGHT, step).columns()
        else:
            weights = ScaledArray(weight, weight_scale, _by_columns(step.recipe.weight))
        of_x = matmul(gradients.rows(), weights, dtype=x_dtype)
        of_x.resize_(*gradient.shape[:-1], weight.shape[1])
    if x is not None:
        inputs = ScaledArray(x, x_scale, _by_columns(step.recipe.input))
        of_weight = matmul(gradients.columns().T, inputs, dtype=weight_dtype)
    if handle is not None and amax is not None:
        record(handle, torch.cat([amax, gradients.amax[None]]))
    return of_x, of_weight


@linear_backward.register_fake
def _(
    gradient: Tensor, x: Tensor | None, x_scale: object, weight: Tensor | None, *others: torch.dtype
) -> tuple[Tensor, Tensor]:
    (*tokens, width), (x_dtype, weight_dtype) = gradient.shape, others[-2:]
    of_x, of_weight = _nothing(gradient)
    if weight is not None:
        of_x = gradient.new_empty(*tokens, weight.shape[1], dtype=x_dtype)
    if x is not None:
        of_weight = gradient.new_empty(width, x.shape[1], dtype=weight_dtype)
    return of_x, of_weight


def _nothing(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty(0), like.new_empty(0)
