"""Memory that a thread uses again for every tile. Fresh pages would cost more than the work."""

import math
import threading

import numpy as np

from fp8kit._backends.libraries.numpy import RAW_WORDS
from fp8kit._spec.elements import Element, size_of
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._files.safetensors import RawArray

_buffers = threading.local()


def scratch(purpose: str, shape: Shape, element: Element) -> RawArray:
    """Uninitialised words, valid until this thread next asks for the same purpose."""
    nbytes = math.prod(shape) * size_of(element)
    buffer: RawArray | None = getattr(_buffers, purpose, None)
    if buffer is None or buffer.size < nbytes:
        buffer = np.empty(nbytes, np.uint8)
        setattr(_buffers, purpose, buffer)
    return buffer[:nbytes].view(RAW_WORDS.dtype(element)).reshape(shape)
