"""Launches kernels with little work on the host."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

_POOL = 1 << 18  # int32 zeros that are filled at once


class Launcher:
    """A kernel with its constants, which must be its last parameters.

    Triton's own launch binds and hashes every argument anew, which takes longer than most kernels
    run. This goes that way once for each kind of arguments, and then calls what was compiled.
    """

    def __init__(self, kernel: Any, options: dict[str, Any], constants: dict[str, Any]) -> None:
        self.kernel = kernel
        self._constants = [constants[name] for name in kernel.arg_names[-len(constants) :]]
        self._options = options
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, first: Tensor, *others: Any) -> None:
        if not programs:
            return
        arguments = first, *others, *self._constants
        key = first.device, _kind(first), *map(_kind, others)
        with torch.cuda.device_of(first):
            if (compiled := self._compiled.get(key)) is not None:
                compiled[programs, 1, 1](*arguments)
            else:  # the interpreter compiles nothing, and returns None
                self._compiled[key] = self.kernel[programs,](*arguments, **self._options)


@functools.lru_cache(maxsize=1024)
def launcher(
    kernel: Any, warps: int = 4, stages: int = 1, registers: int | None = None, **constants: Any
) -> Launcher:
    """The one `Launcher` of a kernel with these constants. `registers` limits those of a thread."""
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
    return Launcher(kernel, options | ({"maxnreg": registers} if registers else {}), constants)


def _kind(argument: Any) -> object:
    """All that Triton compiles into a kernel about an argument."""
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, -(2**31) <= argument < 2**31
    if type(argument) is tuple:
        return tuple(map(_kind, argument))
    if argument is None:
        return None
    # For AMD's cards, Triton addresses a storage of under 2 GiB with 32-bit offsets.
    small = torch.version.hip and argument.untyped_storage().nbytes() < 2**31
    return argument.dtype, argument.data_ptr() % 16 == 0, small


_unused: dict[torch.device, Tensor] = {}
_lock = threading.Lock()


def zeros(count: int, device: torch.device) -> Tensor:
    """int32 zeros for a kernel's atomic maxima, cut from a pool so that no launch fills them.

    Only the default stream has a pool. CUDA graphs are warmed up and captured on other streams,
    and each replay must clear its own memory.
    """
    streams = torch.cuda
    on_side = device.type == "cuda" and streams.current_stream(device) != streams.default_stream(
        device
    )
    if on_side or count > _POOL:
        return torch.zeros(count, dtype=torch.int32, device=device)
    with _lock:
        if (pool := _unused.get(device)) is None or len(pool) < count:
            pool = torch.zeros(_POOL, dtype=torch.int32, device=device)
        _unused[device] = pool[count + -count % 4 :]  # the next cut stays aligned
    return pool[:count]
