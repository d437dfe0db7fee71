"""Keeps the holes that freed tensors leave in the heap from adding up, layer by layer."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """glibc seldom reuses a freed tensor's place, as torch's are aligned, and keeps its pages."""
    if _trim:
        _trim(0)
