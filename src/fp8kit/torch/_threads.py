"""Runs the core on torch's threads, which would otherwise spin on the cores that it needs."""

import functools
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import torch

from fp8kit._backends.native import _core

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def on_torch_threads(compute: Callable[[*_Arguments], _Result]) -> Callable[[*_Arguments], _Result]:
    """Make the core use torch's OpenMP team, and not its own pool, during each call."""

    @functools.wraps(compute)
    def run(*arguments: *_Arguments) -> _Result:
        _core.borrow_team(torch.get_num_threads())
        try:
            return compute(*arguments)
        finally:
            _core.borrow_team(0)

    return run
