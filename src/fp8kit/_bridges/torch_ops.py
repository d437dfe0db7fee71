"""The verbs as `torch.library` ops. Exported programs hold these schemas, so they never change.

Formats, schemes and accumulators travel as their keys, and a seed or an offset as the int64 of the
same bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH, dtype_for, refuse_gradient
from fp8kit._backends.libraries.torch_internals import pytree
from fp8kit._bridges.torch_func import map_round
from fp8kit._ops import casts, matmul, scaling
from fp8kit._ops.arguments import data_storage
from fp8kit._ops.scaled_array import ScaledArray, array_names
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import accumulator_from_key
from fp8kit._spec.elements import element_of
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type, scheme_from_key

_RANDOM = "str rounding, Tensor? seed, SymInt offset"
_CAST = f"(Tensor x, str to, {_RANDOM}, str overflow, Tensor? random_bits) -> Tensor"


def _define(
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[[Any, Tensor], Any] | None = None,
) -> None:
    """Register an op. Without `backward`, differentiating it raises."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def refuse(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            torch.ops.fp8kit.no_gradient(gradient, name, *like) if needed else None
            for like, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        )

    op = torch.library.custom_op(f"fp8kit::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward or refuse, setup_context=remember)


def _pass_through(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient.to(ctx.inputs[0][1]), *[None] * (len(ctx.inputs) - 1)


def _define_cast(verb: Callable[..., Tensor], dtype: Callable[[Tensor, str], torch.dtype]) -> None:
    def real(
        x: Tensor, to: str, rounding: str, seed: Any, offset: int, overflow: str, bits: Any
    ) -> Tensor:
        random = {"seed": seed, "offset": offset % 2**64, "random_bits": bits}
        return verb(x, to, rounding=rounding, overflow=overflow, **random)

    def fake(x: Tensor, to: str, *_: Any) -> Tensor:
        return x.new_empty(x.shape, dtype=dtype(x, to))

    _define(verb.__name__, _CAST, real, fake, _pass_through)


_define_cast(casts.cast, lambda x, to: dtype_for(element_of(to)))
_define_cast(casts.encode, lambda x, to: dtype_for(Format.of(to)._code_type))
_define_cast(casts.round, lambda x, to: x.dtype if x.is_floating_point() else torch.float32)
torch.library.register_vmap("fp8kit::round", map_round)

_define(
    "decode",
    "(Tensor codes, str format, ScalarType dtype) -> Tensor",
    lambda codes, format, dtype: casts.decode(codes, format, dtype=dtype),
    lambda codes, format, dtype: codes.new_empty(codes.shape, dtype=dtype),
)


def _real_quantize(
    x: Tensor, scheme: str, rounding: str, seed: Any, offset: int, scale: Any
) -> tuple[Tensor, Tensor]:
    random = {"rounding": rounding, "seed": seed, "offset": offset % 2**64}
    scaled = scaling.quantize(x, scheme_from_key(scheme), scale=scale, **random)
    return scaled.data, scaled.scale


def empty_scaled(x: Tensor, key: str, *_: Any) -> tuple[Tensor, Tensor]:
    """Uninitialised data and scales, such as `quantize` would give."""
    scheme = scheme_from_key(key)
    return (
        x.new_empty(
            geometry.stored_shape(scheme, x.shape), dtype=dtype_for(data_storage(scheme, TORCH))
        ),
        x.new_empty(
            geometry.scale_shape(scheme, x.shape), dtype=dtype_for(scale_type(scheme).element)
        ),
    )


_define(
    "quantize",
    f"(Tensor x, str scheme, {_RANDOM}, Tensor? scale) -> (Tensor, Tensor)",
    _real_quantize,
    empty_scaled,
)


def _real_quantize_with_tensor_scale(
    x: Tensor, scheme: str, rounding: str, seed: Any, offset: int, *given: Any
) -> tuple[Tensor, Tensor, Tensor]:
    options = dict(zip(("scale", "tensor_scale", "importance", "random_bits"), given, strict=False))
    options |= {"rounding": rounding, "seed": seed, "offset": offset % 2**64}
    scaled = scaling.quantize(x, scheme_from_key(scheme), **options)
    whole = (
        x.new_ones((), dtype=torch.float32) if scaled.tensor_scale is None else scaled.tensor_scale
    )
    return scaled.data, scaled.scale, whole


# `quantize` with more of its options. The last result is the tensor scale, or 1.
_GIVEN = "Tensor? scale, Tensor? tensor_scale, Tensor? importance"
for _name, _given in ("tensor_scale", _GIVEN), ("random_bits", f"{_GIVEN}, Tensor random_bits"):
    _define(
        f"quantize_with_{_name}",
        f"(Tensor x, str scheme, {_RANDOM}, {_given}) -> (Tensor, Tensor, Tensor)",
        _real_quantize_with_tensor_scale,
        lambda x, key, *_: (*empty_scaled(x, key), x.new_empty((), dtype=torch.float32)),
    )


def _real_multiply_scales(scale: Tensor, tensor_scale: Tensor) -> Tensor:
    return scaling.dequantize(ScaledArray(scale, tensor_scale, Scheme(scale.dtype)))


# Narrow scales times their tensor scale, which `dequantize` then takes as float32 scales.
_define(
    "multiply_scales",
    "(Tensor scale, Tensor tensor_scale) -> Tensor",
    _real_multiply_scales,
    lambda scale, tensor_scale: scale.new_empty(scale.shape, dtype=torch.float32),
)


def _shape(data: Tensor, scheme: str | None) -> tuple[int, ...]:
    return (
        geometry.element_shape(scheme_from_key(scheme), data.shape) if scheme else tuple(data.shape)
    )


def _operand(data: Tensor, scale: Tensor | None, scheme: str | None, whole: Any = None) -> Any:
    """A `ScaledArray` from an op's arguments for one, or the data if it has no scheme."""
    return ScaledArray(data, scale, scheme_from_key(scheme), tensor_scale=whole) if scheme else data


_define(
    "dequantize",
    "(Tensor data, Tensor scale, str scheme, ScalarType dtype) -> Tensor",
    lambda data, scale, scheme, dtype: scaling.dequantize(
        _operand(data, scale, scheme), dtype=dtype
    ),
    lambda data, scale, scheme, dtype: data.new_empty(_shape(data, scheme), dtype=dtype),
)


def _real_matmul(*arguments: Any) -> Any:
    names = "accumulator", "promote_every", "initial", "bias", "dtype"
    options = dict(zip(names, arguments[6:11], strict=True))
    options["accumulator"] = accumulator_from_key(options["accumulator"])
    a, b = (*arguments[:3], *arguments[11:12]), (*arguments[3:6], *arguments[12:])
    return matmul.matmul(_operand(*a), _operand(*b), **options)


def _fake_matmul(*arguments: Any) -> Tensor:
    a, b = arguments[0], arguments[3]
    shape = matmul.product_shape(_shape(a, arguments[2]), _shape(b, arguments[5]))
    result: Tensor = a.new_empty(shape, dtype=arguments[10])
    return result


_MATMUL = (
    "Tensor a, Tensor? a_scale, str? a_scheme, Tensor b, Tensor? b_scale, str? b_scheme, "
    "str accumulator, SymInt? promote_every, Tensor? initial, Tensor? bias, ScalarType dtype"
)
_define("matmul", f"({_MATMUL}) -> Tensor", _real_matmul, _fake_matmul)
# Tensor scales stay apart, since tensor cores cannot take them multiplied into the block scales.
_define(
    "matmul_with_tensor_scales",
    f"({_MATMUL}, Tensor? a_tensor_scale, Tensor? b_tensor_scale) -> Tensor",
    _real_matmul,
    _fake_matmul,
)

# A compiler traces the backward pass even if it will never run, so the error waits until it does.
_define(
    "no_gradient",
    "(Tensor gradient, str verb, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda gradient, verb, shape, dtype: refuse_gradient(verb),
    lambda gradient, verb, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


def _flatten(scaled: ScaledArray) -> tuple[list[Tensor], str]:
    return [getattr(scaled, name) for name in array_names(scaled.scheme)], scaled.scheme._key


def _flatten_with_keys(scaled: ScaledArray) -> tuple[list[Any], str]:
    leaves, key = _flatten(scaled)
    return list(zip(map(pytree.GetAttrKey, array_names(scaled.scheme)), leaves, strict=True)), key


def _unflatten(leaves: Any, key: str) -> ScaledArray:
    arrays = dict(zip(array_names(scheme_from_key(key)), leaves, strict=True))
    return ScaledArray._unchecked(**arrays, scheme=scheme_from_key(key))


pytree.register_pytree_node(
    ScaledArray,
    _flatten,
    _unflatten,
    serialized_type_name="fp8kit.ScaledArray",
    flatten_with_keys_fn=_flatten_with_keys,
)
