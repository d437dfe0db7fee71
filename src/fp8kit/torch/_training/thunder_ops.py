"""What the executor takes from a Thunder trace, and the operators that it puts there instead."""

import functools
from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import ProxyTag, TensorProxy, pyval
from thunder.core.symbol import BoundSymbolTag
from thunder.core.trace import get_tracectx
from thunder.extend import OperatorExecutor, register_executor
from torch import Tensor

from fp8kit._backends.libraries.torch import dtype_for
from fp8kit._backends.libraries.torch_internals import pytree
from fp8kit._bridges.verbs import cast
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.spellings import SPELLINGS
from fp8kit._version import __version__
from fp8kit.torch._training import product
from fp8kit.torch._training.passes import Saved, backward_pass, forward_pass
from fp8kit.torch._training.quantizing import Scaling

EXECUTOR = OperatorExecutor("fp8kit", version=__version__)
register_executor(EXECUTOR)

_FP8 = {getattr(torch, name) for name in SPELLINGS["torch"]}
_TARGETS = _FP8 | set(map(dtype_for, FLOATS))


def _dtype(x: Any) -> Any:
    """A proxy's dtype, or any spelling of a dtype, as torch's."""
    return dtypes.to_torch_dtype(dtypes.to_dtype(x))


# Conversions

_cast = EXECUTOR.register_operator(
    "fp8kit_cast", meta=lambda x, to: TensorProxy(like=x, dtype=dtypes.to_dtype(to)), fn=cast
)


def _is_ours(x: Any, to: Any) -> bool:
    if not isinstance(x, TensorProxy) or to is None:
        return False
    source, target = _dtype(x), _dtype(to)
    real = source in _TARGETS or not (source.is_floating_point or source.is_complex)
    return real and target in _TARGETS and source != target and bool({source, target} & _FP8)


def _convert(x: Any, dtype: Any) -> Any:
    return _cast(x, _dtype(dtype))


def _target(*arguments: Any, device: Any = None, dtype: Any = None, **_: Any) -> Any:
    """The device and the dtype in the arguments of `Tensor.to`."""
    return ltorch._parse_to_device_and_dtype(*arguments, device=device, dtype=dtype)


def _to(x: Any, *arguments: Any, memory_format: Any = None, **options: Any) -> Any:
    device, dtype = _target(*arguments, **options)
    result = _convert(x, dtype)
    if device in (None, x.device) and memory_format is None:
        return result
    return ltorch.to(result, device=device, memory_format=memory_format)


def _widen_with_gradient(x: Any, dtype: torch.dtype) -> Any:
    result = _convert(x, dtype)
    prims.put_grad(x, _convert(prims.get_grad(result), x))
    return result


EXECUTOR.register_implementation(
    prims.convert_element_type,
    checker=lambda x, dtype: _is_ours(x, dtype),
    execution_transform=_convert,
)
# torch's executor would take these whole, before they are broken down to the primitive.
EXECUTOR.register_implementation(
    ltorch.to,
    checker=lambda x, *arguments, **options: _is_ours(x, _target(*arguments, **options)[1]),
    execution_transform=_to,
)
for _method in ("half", "bfloat16", "double"):
    _wide = getattr(torch, _method)
    EXECUTOR.register_implementation(
        getattr(ltorch, _method),
        checker=lambda x, **options: not options and _dtype(x) in _FP8,
        execution_transform=functools.partial(_convert, dtype=_wide),
        grad_transform=functools.partial(_widen_with_gradient, dtype=_wide),
    )


# Layers


def _operator(name: str, function: Callable[..., Any]) -> Any:
    """Register a function with Thunder, which learns result shapes from a run on meta tensors."""

    def empty(x: TensorProxy) -> Tensor:
        return torch.empty(x.shape, dtype=_dtype(x), device="meta")

    def meta(first: TensorProxy, *others: Any) -> Any:
        def proxy(x: Tensor) -> TensorProxy:
            return TensorProxy(like=first, shape=tuple(x.shape), dtype=dtypes.to_dtype(x.dtype))

        results = function(*pytree.tree_map_only(TensorProxy, empty, (first, *others)))
        return pytree.tree_map_only(Tensor, proxy, results)

    return EXECUTOR.register_operator(name, meta=meta, fn=function)


# A trace holds neither named tuples nor strings within tuples. So each operator's last arguments
# are those of `Scaling.from_key`.
def _flat_forward(
    x: Any, weight: Any, bias: Any, dtype: Any, flags: tuple[bool, ...], *scaling: Any
) -> Any:
    output, saved = forward_pass(x, weight, bias, Scaling.from_key(*scaling), dtype, *flags)
    return output, tuple(saved)


def _flat_backward(
    gradient: Any, saved: Any, x_dtype: Any, weight_dtype: Any, needs_bias_grad: bool, *scaling: Any
) -> Any:
    records = Saved(*saved), Scaling.from_key(*scaling)
    return tuple(backward_pass(gradient, *records, x_dtype, weight_dtype, needs_bias_grad))


_forward = _operator("fp8kit_linear_forward", _flat_forward)
_backward = _operator("fp8kit_linear_backward", _flat_backward)
_layer = EXECUTOR.register_operator(
    "fp8kit_linear", like=lambda *arguments: _forward(*arguments)[0]
)


def _wants_gradient(x: Any) -> bool:
    """Thunder sets `requires_grad` reliably only on a trace's inputs, which have a `history`."""
    return x is not None and (x.requires_grad or x.history is None)


def _product(x: Any, weight: Any, bias: Any, scaling: Scaling, sharded: Any) -> Any:
    autocast = get_compile_data().autocast_stack.get_dtype_for_device_if_enabled(x.device.type)
    dtype = product.output_dtype(_dtype(x), _dtype(weight), autocast and _dtype(autocast))
    tensors = scaling.seeds, scaling.peaks, scaling.handle
    flat = pyval(scaling.recipe), *tensors, bool(scaling.training), pyval(scaling.watch_key)
    amax = scaling.weight_amax, scaling.input_amax
    return _layer(x, weight, bias, dtype, (False, False, bool(sharded)), *flat, *amax)


def _save_seeds(seeds: Any) -> None:
    """Save the seeds: Thunder's checkpointing would redraw them from an unrestored generator."""
    for line in get_tracectx().bound_symbols:
        if any(result.name == seeds.name for result in line.flat_proxy_outs):
            line.tags.discard(BoundSymbolTag.RECOMPUTE_IN_BACKWARD)
            line.output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)


def _layer_with_gradient(
    x: Any, weight: Any, bias: Any, dtype: Any, flags: tuple[bool, ...], *scaling: Any
) -> Any:
    if (seeds := Scaling.from_key(*scaling).seeds) is not None:
        _save_seeds(seeds)
    needs_x_grad, needs_weight_grad, needs_bias_grad = map(_wants_gradient, (x, weight, bias))
    *_, sharded = flags
    flags = needs_x_grad, needs_weight_grad, sharded
    output, saved = _forward(x, weight, bias, dtype, flags, *scaling)
    of_output = prims.get_grad(output)
    gradients = _backward(of_output, saved, _dtype(x), _dtype(weight), needs_bias_grad, *scaling)
    for each, gradient in zip((x, weight, bias), gradients, strict=True):
        if gradient is not None:
            prims.put_grad(each, ltorch.to(gradient, each.dtype))
    return output


EXECUTOR.register_implementation(
    _layer,
    execution_transform=lambda *arguments: _forward(*arguments)[0],
    grad_transform=_layer_with_gradient,
)
EXECUTOR._lookasides[product.with_autograd] = _product
