"""Launches kernels with little work on the host."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

_POOL = 1 << 18  # int32 zeros that are filled at once


class UntrustedError(Exception):
    """A kernel was not launched, because it failed its probe or cannot be probed now."""


class Launcher:
    """A kernel with its constants, which must be its last parameters.

    Triton's own launch binds and hashes every argument anew, which takes longer than most kernels
    run. This goes that way once for each kind of arguments, and then calls what was compiled.
    If there is a `probe`, each compiled kernel must pass it first: see `probes.py`.
    """

    def __init__(
        self,
        kernel: Any,
        options: dict[str, Any],
        constants: dict[str, Any],
        probe: Callable[..., bool] | None,
    ) -> None:
        self.kernel, self._probe = kernel, probe
        self._passed: dict[tuple[object, ...], bool] = {}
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
                return
            if self._probe and not self._passes(self._probe, key, first, *others):
                raise UntrustedError
            # The interpreter compiles nothing, and returns None.
            self._compiled[key] = self.kernel[programs,](*arguments, **self._options)

    def _passes(self, probe: Callable[..., bool], key: tuple[object, ...], *given: Any) -> bool:
        """Whether the kernel that is compiled for these arguments gives the CPU's bytes."""
        if key in self._passed or is_capturing(given[0].device):  # a probe waits for the device
            return self._passed.get(key, False)
        compiled = self.kernel.warmup(*given, *self._constants, grid=(1,), **self._options)

        def run(*arguments: Any) -> None:
            if compiled is None:
                self.kernel[1,](*arguments, *self._constants, **self._options)
            else:
                compiled[1, 1, 1](*arguments, *self._constants)

        self._passed[key] = probe(run, *given)
        if not self._passed[key]:
            warnings.warn(
                f"Triton {triton.__version__} with torch {torch.__version__} miscompiles fp8kit's "
                f"kernel {self.kernel.__name__}, so a slower one that rounds in integers is used",
                RuntimeWarning,
                stacklevel=1,
            )
        return self._passed[key]


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording the current stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=1024)
def launcher(
    kernel: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    probe: Callable[..., bool] | None = None,
    **constants: Any,
) -> Launcher:
    """The one `Launcher` of a kernel with these constants. `registers` limits those of a thread."""
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
    options |= {"maxnreg": registers} if registers else {}
    return Launcher(kernel, options, constants, probe)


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
