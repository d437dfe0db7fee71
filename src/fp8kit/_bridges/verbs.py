"""The public verbs: those of `_ops`, sent to their custom ops while torch is tracing."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

from fp8kit._ops import casts, scaling
from fp8kit._ops.matmul import matmul as _matmul
from fp8kit._ops.scaled_array import ScaledArray

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@functools.cache  # an import statement in every call would be slow
def _torch_internals() -> ModuleType:
    from fp8kit._backends.libraries import torch_internals

    return torch_internals


def _traceable(verb: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a verb work under `torch.compile` and `torch.export`, without importing torch."""
    name = verb.__name__

    @functools.wraps(verb)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if (torch := sys.modules.get("torch")) is None:
            return verb(*arguments, **options)
        in_dynamo = torch.compiler.is_dynamo_compiling()
        if in_dynamo or _torch_internals().dispatch_mode_count():
            from fp8kit._bridges import torch_verbs

            first = arguments[0] if arguments else next(iter(options.values()), None)
            if torch_verbs.take(first.data if isinstance(first, ScaledArray) else first):
                traced: Callable[_Arguments, _Result] = getattr(torch_verbs, name)
                return traced(*arguments, **options)
        # Keep Dynamo out of the kernels, whether it is tracing this frame or waits for the next.
        if in_dynamo or _torch_internals().dynamo_frame_hook():
            outside: Callable[_Arguments, _Result] = torch.compiler.disable(verb)
            return outside(*arguments, **options)
        return verb(*arguments, **options)

    call.__module__ = "fp8kit"  # where pickle finds it
    return call


cast = _traceable(casts.cast)
encode = _traceable(casts.encode)
round = _traceable(casts.round)
decode = _traceable(casts.decode)
quantize = _traceable(scaling.quantize)
dequantize = _traceable(scaling.dequantize)
matmul = _traceable(_matmul)
