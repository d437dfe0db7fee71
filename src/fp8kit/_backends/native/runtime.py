"""The instruction set and the number of threads that the core uses."""

import os
import threading

from fp8kit._backends.native import _core
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._system import at_fork

_MOST_THREADS = 1024

threads: int
isa: int  # a position in `_core.instruction_sets()`

_core.watch_signals_in(threading.main_thread().ident)
# Whichever thread forks is the child's main one.
at_fork(after_in_child=lambda: _core.watch_signals_in(threading.get_ident()))


def set_num_threads(n: int) -> None:
    """Set how many threads the CPU kernels use. Their results never depend on it.

    The default is `FP8KIT_NUM_THREADS`, or else the number of CPUs that the process may run on.

    >>> set_num_threads(get_num_threads())
    """
    global threads
    threads = _thread_count("the number of threads", require_integer("the number of threads", n))


def get_num_threads() -> int:
    """How many threads the CPU kernels use.

    >>> get_num_threads() >= 1
    True
    """
    return threads if "threads" in globals() else __getattr__("threads")


def _thread_count(option: str, count: int | str) -> int:
    if not (str(count).isdecimal() and 1 <= int(count) <= _MOST_THREADS):
        raise ValueError(
            f"{option} must be a whole number from 1 to {_MOST_THREADS}; got {count!r}"
        )
    return int(count)


def _default_threads() -> int:
    if setting := os.environ.get("FP8KIT_NUM_THREADS"):
        return _thread_count("FP8KIT_NUM_THREADS", setting)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, _MOST_THREADS)


def _default_isa() -> int:
    available = _core.instruction_sets()
    name = os.environ.get("FP8KIT_ISA") or available[0]
    require_choice("on this CPU, FP8KIT_ISA", name, available)
    return available.index(name)


def __getattr__(name: str) -> int:
    """The environment is read on first use, so that a mistake in it does not break the import."""
    if name not in ("threads", "isa"):
        raise AttributeError(name)
    value = globals()[name] = _default_threads() if name == "threads" else _default_isa()
    return value
