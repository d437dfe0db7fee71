"""A cache for functions that `torch.compile` traces."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


def cached(function: Callable[[_Argument], _Result]) -> Callable[[_Argument], _Result]:
    """An `lru_cache` that steps aside for Dynamo, which would warn every user about it."""
    remembered = functools.lru_cache(maxsize=256, typed=True)(function)

    @functools.wraps(function)
    def call(argument: _Argument) -> _Result:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            return function(argument)
        return remembered(argument)

    return call
