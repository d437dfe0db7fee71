"""A linear layer's three products, as one op for each pass.

Whole passes are ops so that no compiler can choose to save a wide tensor for the backward pass.
Exported programs hold these schemas, so they never change. An output that is not needed is empty.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, torch_internals
from fp8kit._backends.libraries.torch import TORCH, dtype_for
from fp8kit._backends.protocol import NO_RANDOM, Operand, Parts, Random
from fp8kit._bridges.torch_ops import empty_scaled
from fp8kit._ops.arguments import storage_of
from fp8kit._spec import geometry
from fp8kit._spec.cast import make_cast
from fp8kit._spec.recipe import Recipe, recipe_from_key
from fp8kit._spec.reference import block_scale
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.torch._threads import on_torch_threads
from fp8kit.torch._training.history import join_outer_pass, record

_INPUT, _WEIGHT, _GRADIENT = range(3)

_scale_for = functools.lru_cache(maxsize=4096)(lambda peak, scheme: block_scale([peak], scheme))


def flattened(x: Tensor) -> Tensor:
    """x as a matrix with a row for each token."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@functools.lru_cache(maxsize=256)
def _by_columns(scheme: Scheme) -> Scheme:
    """The scheme with its block transposed, for a product that sums over the first axis."""
    return geometry.permuted(scheme, (1, 0))


def _parts(data: Tensor, scale: Tensor, scheme: Scheme) -> Parts:
    return Parts(Operand(data, scheme.format, TORCH), scale, scheme)


def _transposed(x: Parts) -> Parts:
    assert x.scheme is not None
    return _parts(x.data.array.T, x.scale.T, _by_columns(x.scheme))


def _product(a: Parts, b: Parts, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    shape, addend = (a.shape[0], b.shape[1]), None if bias is None else adopt(bias)
    result = str(dtype).removeprefix("torch.")
    product: Tensor = backend_for(a.data).matmul(a, b, shape, "native", None, addend, result)
    return product


class _Matrix:
    """The input, weight or gradient, quantized on demand for a product along either axis."""

    def __init__(self, x: Tensor, role: int, step: "_Step") -> None:
        self._x, self._scheme = adopt(flattened(x)), step.recipe._schemes[role]
        self._backend = backend_for(self._x)
        self._cast = make_cast(self._scheme.format, step.recipe._roundings[role], "propagate")
        self._random = NO_RANDOM
        if step.seeds is not None and self._cast.rounding == "stochastic":
            self._random = Random(TORCH.held_seed(step.seeds[role], x))
        self._peak = 0.0 if step.peaks is None else step.peaks.tolist()[role]
        self._quantized: dict[Scheme, Parts] = {}

    @functools.cached_property
    def amax(self) -> Tensor:
        x: Tensor = self._x.array
        if not x.numel():
            return x.new_zeros((), dtype=torch.float32)
        low, high = torch.aminmax(x)
        return torch.maximum(-low, high).float()

    def rows(self) -> Parts:
        return self._quantize(self._scheme)

    def columns(self) -> Parts:
        return self._quantize(_by_columns(self._scheme))

    def _quantize(self, scheme: Scheme) -> Parts:
        if scheme not in self._quantized:  # a square block serves both products
            storage, scale = storage_of(scheme.format, TORCH), self._delayed_scale()
            self._quantized[scheme] = self._backend.quantize(
                self._x, scheme, self._cast, self._random, storage, scale
            )
        return self._quantized[scheme]

    def _delayed_scale(self) -> Tensor | None:
        """The scale that the history gives, or None to take one from the tensor at hand.

        A tensor that holds Inf or NaN must end with a NaN scale, since the format may have neither.
        """
        if not self._peak:
            return None
        scale, dtype = (
            _scale_for(self._peak, self._scheme),
            dtype_for(scale_type(self._scheme).element),
        )
        if self._x.array.is_cpu:
            finite = math.isfinite(self.amax)
            return self.amax.new_full((1, 1), scale).to(dtype) if finite else None
        return (self.amax * 0 + scale).to(dtype).view(1, 1)


class _Step(NamedTuple):
    """What decides how one call's tensors are quantized. Seeds and peaks are by role."""

    recipe: Recipe
    seeds: Tensor | None
    peaks: Tensor | None


class _Pass:
    """An op whose kernels run on torch's threads. Eager calls skip the slow dispatcher."""

    def __init__(self, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        self._run = run = on_torch_threads(compute)
        self.op = torch.library.custom_op(f"fp8kit::{compute.__name__}", run, mutates_args=())

    def __call__(self, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        if torch_internals.in_forward_mode():  # compiled, an op would give tangents of zero
            raise TypeError("an FP8 Linear has no forward-mode derivative")
        traced = (
            torch.compiler.is_dynamo_compiling()
            or torch_internals.dispatch_mode_count()
            or torch_internals.dynamo_frame_hook()
        )
        return (self.op if traced or type(x) is not Tensor or x.is_meta else self._run)(x, *others)


@_Pass
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output; x's and the weight's data and scales for the backward pass; and their amax."""
    step = _Step(recipe_from_key(recipe), seeds, peaks)
    if handle is not None:
        join_outer_pass(handle)
    inputs, weights = _Matrix(x, _INPUT, step), _Matrix(weight, _WEIGHT, step)
    output = _product(inputs.rows(), _transposed(weights.rows()), dtype, bias)
    output.resize_(*x.shape[:-1], len(weight))  # autograd would forbid changing a view in place

    def saved(matrix: _Matrix, wanted: bool) -> tuple[Any, Any]:
        return matrix.columns().arrays if wanted else _empty_pair(x)

    amax = x.new_empty(0) if peaks is None else torch.stack([inputs.amax, weights.amax])
    return output, *saved(inputs, save_x), *saved(weights, save_weight), amax


@linear.op.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    seeds: Tensor | None,
    peaks: Tensor | None,
    handle: Tensor | None,
    dtype: torch.dtype,
    save_x: bool,
    save_weight: bool,
) -> tuple[Tensor, ...]:
    known = recipe_from_key(recipe)
    return (
        x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype),
        *(empty_scaled(flattened(x), _by_columns(known.input)._key) if save_x else _empty_pair(x)),
        *(empty_scaled(weight, _by_columns(known.weight)._key) if save_weight else _empty_pair(x)),
        x.new_empty(0) if peaks is None else x.new_empty(2, dtype=torch.float32),
    )


@_Pass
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
    """The gradient of x if the weight was saved, and that of the weight if x was.

    A weight without scales has yet to be quantized. With a handle, amax values are recorded.
    """
    step = _Step(recipe_from_key(recipe), seeds, peaks)
    gradients = _Matrix(gradient, _GRADIENT, step)
    of_x, of_weight = _empty_pair(gradient)
    if weight is not None:
        if weight_scale is None:
            weights = _Matrix(weight, _WEIGHT, step).columns()
        else:
            weights = _parts(weight, weight_scale, _by_columns(step.recipe.weight))
        of_x = _product(gradients.rows(), weights, x_dtype)
        of_x.resize_(*gradient.shape[:-1], weight.shape[1])
    if x is not None and x_scale is not None:
        inputs = _parts(x, x_scale, _by_columns(step.recipe.input))
        of_weight = _product(_transposed(gradients.columns()), inputs, weight_dtype)
    if handle is not None and amax is not None:
        record(handle, torch.cat([amax, gradients.amax[None]]))
    return of_x, of_weight


@linear_backward.op.register_fake
def _(
    gradient: Tensor, x: Tensor | None, x_scale: object, weight: Tensor | None, *others: torch.dtype
) -> tuple[Tensor, Tensor]:
    (*tokens, width), (x_dtype, weight_dtype) = gradient.shape, others[-2:]
    of_x, of_weight = _empty_pair(gradient)
    if weight is not None:
        of_x = gradient.new_empty(*tokens, weight.shape[1], dtype=x_dtype)
    if x is not None:
        of_weight = gradient.new_empty(width, x.shape[1], dtype=weight_dtype)
    return of_x, of_weight


def _empty_pair(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty(0), like.new_empty(0)
