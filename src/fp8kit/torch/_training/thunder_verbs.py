"""The verbs inside `thunder.jit`.

Thunder interprets a function's bytecode with proxies in place of tensors. A *lookaside* is what it
calls instead of interpreting a given function. Each conversion has one here, which puts an operator
in the trace. When the trace runs, that operator calls the verb's `torch.library` op.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from thunder import clang
from thunder.core import dtypes, jit_ext, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import (
    ProvenanceRecord,
    PseudoInst,
    interpreter_needs_wrap,
    wrap_const,
)
from thunder.core.proxies import AnyProxy, Proxy, StringProxy, TensorProxy, pyval
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH
from fp8kit._bridges import torch_verbs, verbs
from fp8kit._spec.elements import element_of, float_of
from fp8kit._spec.format import Format
from fp8kit.torch._training.thunder_ops import EXECUTOR
from fp8kit.torch._training.thunder_tags import never_recompute


def _add_unsigned_dtypes() -> None:
    """Let traces hold `random_bits` and wide codes. Thunder lacks their two dtypes."""
    for known in (torch.uint16, torch.uint32):
        if known not in dtypes._torch_to_thunder_dtype_map:
            added = dtypes.unsignedinteger("uint", "ui", bytes=known.itemsize, is_weak=False)
            dtypes.integer_dtypes.add(added)
            dtypes._torch_to_thunder_dtype_map[known] = added
            dtypes._thunder_to_torch_dtype_map[added] = known


_add_unsigned_dtypes()


# Fresh seeds

_draws = itertools.count()
# The number tells draws apart, so that no pass merges two as a common subexpression.
_draw = EXECUTOR.register_operator(
    "fp8kit_fresh_seed",
    meta=lambda x, number: TensorProxy(shape=(), device=x.device, dtype=dtypes.int64),
    fn=lambda x, number: TORCH.fresh_seed(x),
    tags=[prims.OpTags.RANDOM_OP],
)
EXECUTOR.register_implementation(_draw, _draw, grad_transform=_draw)  # no gradient reaches x


def _fresh_seed(x: TensorProxy) -> Any:
    seed = _draw(x, next(_draws))
    never_recompute(seed)
    return seed


# Operators


def _gradient_operator(name: str, function: Callable[..., Tensor]) -> Any:
    def meta(gradient: TensorProxy, dtype: torch.dtype) -> TensorProxy:
        return TensorProxy(like=gradient, dtype=dtypes.to_dtype(dtype))

    return EXECUTOR.register_operator(name, meta=meta, fn=function)


# Eager autograd converts a gradient with torch's `to`. Ours would overflow differently.
_pass_gradient = _gradient_operator("fp8kit_pass_gradient", lambda x, dtype: x.to(dtype))
_refuse_gradient = _gradient_operator(
    "fp8kit_decode_gradient",
    lambda x, dtype: torch.ops.fp8kit.no_gradient(x, "decode", x.shape, dtype),
)


def _operator(name: str, function: Callable[..., Tensor], backward: Any) -> Any:
    """Register a function of `torch_verbs`. `backward` is None if it returns integers."""

    def meta(x: TensorProxy, format: str, **options: Any) -> TensorProxy:
        # Only decode's `dtype` affects the result's type. The op checks the others when it runs.
        typed = {"dtype": options["dtype"]} if "dtype" in options else {}
        empty = torch.empty(0, dtype=dtypes.to_torch_dtype(x.dtype), device="meta")
        return TensorProxy(like=x, dtype=dtypes.to_dtype(function(empty, format, **typed).dtype))

    def with_gradient(x: TensorProxy, format: str, **options: Any) -> Any:
        result = operator(x, format, **options)
        if backward is not None and dtypes.is_inexact_dtype(x.dtype):
            prims.put_grad(x, backward(prims.get_grad(result), dtypes.to_torch_dtype(x.dtype)))
        return result

    operator = EXECUTOR.register_operator(name, meta=meta, fn=function)
    EXECUTOR.register_implementation(operator, operator, grad_transform=with_gradient)
    return operator


_OPERATORS = {
    "cast": _operator("fp8kit_cast_with_options", torch_verbs.cast, _pass_gradient),
    "round": _operator("fp8kit_round", torch_verbs.round, _pass_gradient),
    "encode": _operator("fp8kit_encode", torch_verbs.encode, None),
    "decode": _operator("fp8kit_decode", torch_verbs.decode, _refuse_gradient),
}


# Lookasides


def _trace(verb: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Put a call of a verb in the trace, with formats and dtypes as their names."""
    name = verb.__name__
    if EXECUTOR not in get_compile_data().executors_list:
        verbs.refuse_thunder(name)
    given = inspect.signature(verb).bind(*arguments, **keywords).arguments
    (x_name, x), (_, format), *others = ((key, _plain(value)) for key, value in given.items())
    options = {key: value for key, value in others if value is not None or key == "dtype"}
    if "out" in options:
        raise NotImplementedError(f"fp8kit.{name} takes no `out` inside thunder.jit")
    _require_tensor(name, x_name, x)
    if "random_bits" in options:
        _require_tensor(name, "random_bits", options["random_bits"])
    if "dtype" in options:
        options["dtype"] = float_of("dtype", options["dtype"])
    if options.get("rounding") == "stochastic" and not options.keys() & {"seed", "random_bits"}:
        options["seed"] = _fresh_seed(x)
    target = element_of(format) if name == "cast" else Format.of(format)
    return _OPERATORS[name](x, target if isinstance(target, str) else target._key, **options)


def _plain(value: Any) -> Any:
    """An argument as eager mode would have it."""
    if isinstance(value, dtypes.dtype):  # such as `x.dtype`
        return dtypes.to_torch_dtype(value)
    if isinstance(value, np.integer):
        return int(value)
    return pyval(value) if isinstance(value, StringProxy) else value


def _require_tensor(verb: str, option: str, value: Any) -> None:
    if not isinstance(value, TensorProxy):
        raise TypeError(
            f"inside thunder.jit, fp8kit.{verb} needs a torch tensor as `{option}`, since Thunder "
            f"would keep anything else as a constant; got {type(value).__name__}"
        )


def _guard(argument: Any) -> None:
    """Make Thunder trace again when an argument changes.

    It watches tensors and numbers itself, but would keep the first `Format`, dtype or None that it
    saw. An argument comes wrapped with its provenance, which says where the next call will find it.
    """
    value, provenance = _plain(argument.value), argument.provenance
    if isinstance(argument.value, int) or isinstance(value, Proxy | np.ndarray | list):
        return  # watched already, or about to be refused
    if isinstance(value, Format):  # a trace cannot hold one, so watch its key
        path = [provenance, wrap_const("_key").provenance]
        value, provenance = value._key, ProvenanceRecord(PseudoInst.LOAD_ATTR, inputs=path)
    if jit_ext.should_register_for_prologue(provenance):
        found = AnyProxy(value, history=provenance)
        jit_ext.get_jit_ctx().add_constraint((clang.check_literal_like, found, value))


def _register(verb: Callable[..., Any]) -> None:
    trace = interpreter_needs_wrap(functools.partial(_trace, verb))

    def lookaside(*arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()):
            _guard(argument)
        return trace(*arguments, **keywords)

    # An executor's own lookasides are not told the provenance, so this is one of Thunder's.
    jit_ext.register_general_jit_lookaside(verb)(lookaside)


for _name in _OPERATORS:
    _register(getattr(verbs, _name))
