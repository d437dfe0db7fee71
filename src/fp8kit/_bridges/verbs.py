"""The public verbs: those of `_ops`, sent to their custom ops while torch is tracing."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from fp8kit._ops import casts, scaling
from fp8kit._ops.matmul import matmul as _matmul
from fp8kit._ops.scaled_array import ScaledArray

_Verb = TypeVar("_Verb", bound=Callable[..., Any])


@functools.cache  # an import statement in every call would be slow
def _torch_internals() -> ModuleType:
    from fp8kit._backends.libraries import torch_internals

    return torch_internals


def refuse_thunder(name: str) -> NoReturn:
    """Stop Thunder from interpreting a verb. It would keep the first result as a constant."""
    if name in ("cast", "round", "encode", "decode"):
        remedy = "without fp8kit's executor: pass `executors=[fp8kit.torch.thunder_executor()]`"
    else:
        remedy = "as only cast, round, encode and decode do: call it outside, or use torch.compile"
    raise NotImplementedError(f"fp8kit.{name} does not work inside thunder.jit, {remedy}")


def _traceable(verb: _Verb) -> _Verb:
    """Make a verb work under `torch.compile` and `torch.export`, without importing torch."""
    name = verb.__name__

    @functools.wraps(verb)
    def call(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return verb(*arguments, **options)
        in_dynamo = torch.compiler.is_dynamo_compiling()
        internals = None if in_dynamo else _torch_internals()
        if (
            internals is None
            or internals.dispatch_mode_count()
            or (name == "round" and internals.in_grad_or_vmap())
        ):
            from fp8kit._bridges import torch_verbs

            first = arguments[0] if arguments else next(iter(options.values()), None)
            if torch_verbs.is_traceable(first.data if isinstance(first, ScaledArray) else first):
                return getattr(torch_verbs, name)(*arguments, **options)
        # Keep Dynamo out of the kernels, whether it is tracing this frame or waits for the next.
        if internals is None or internals.dynamo_frame_hook():
            return torch.compiler.disable(verb)(*arguments, **options)
        # Thunder's interpreter answers True to `is_compiling`. Our executor replaces this call.
        if (
            "thunder.core.trace" in sys.modules
            and torch.compiler.is_compiling()
            and sys.modules["thunder.core.trace"].is_tracing()
        ):
            refuse_thunder(name)
        return verb(*arguments, **options)

    call.__module__ = "fp8kit"  # where pickle finds it
    return call  # type: ignore[return-value]


cast = _traceable(casts.cast)
encode = _traceable(casts.encode)
round = _traceable(casts.round)
decode = _traceable(casts.decode)
quantize = _traceable(scaling.quantize)
dequantize = _traceable(scaling.dequantize)
matmul = _traceable(_matmul)
