"""Keeps `torch.compile` from tracing into a verb, whose work it cannot see."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager(verb: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a verb break the graph and run as it is, without importing torch."""

    @functools.wraps(verb)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        torch = sys.modules.get("torch")
        run = verb
        # Dynamo is either tracing this frame, or has let it run and waits for the next.
        if torch and (
            torch.compiler.is_dynamo_compiling()
            or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        ):
            run = torch.compiler.disable(verb)
        return run(*arguments, **options)

    return call
