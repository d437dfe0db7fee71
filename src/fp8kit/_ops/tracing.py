"""Sends a verb to its custom op while torch is tracing, since a tracer cannot see into kernels."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fp8kit._ops.scaled_array import ScaledArray

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def traceable(verb: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a verb work under `torch.compile` and `torch.export`, without importing torch."""
    name = verb.__name__

    @functools.wraps(verb)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if (torch := sys.modules.get("torch")) is None:
            return verb(*arguments, **options)
        in_dynamo = torch.compiler.is_dynamo_compiling()
        watched = in_dynamo or torch._C._len_torch_dispatch_stack()
        # In forward mode an op would give tangents of zero, where the verb refuses.
        if watched and torch.autograd.forward_ad._current_level < 0:
            first = arguments[0] if arguments else next(iter(options.values()), None)
            if isinstance(first.data if isinstance(first, ScaledArray) else first, torch.Tensor):
                from fp8kit._ops import torch_verbs

                traced: Callable[_Arguments, _Result] = getattr(torch_verbs, name)
                return traced(*arguments, **options)
        # Dynamo is either tracing this frame, or has let it run and waits for the next.
        if in_dynamo or torch._C._dynamo.eval_frame.get_eval_frame_callback():
            outside: Callable[_Arguments, _Result] = torch.compiler.disable(verb)
            return outside(*arguments, **options)
        return verb(*arguments, **options)

    return call
