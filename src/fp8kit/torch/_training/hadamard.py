"""The Hadamard transform over tokens, which spreads an outlier over its block."""

import functools

import torch
from torch import Tensor

from fp8kit._backends.libraries import torch_internals
from fp8kit._spec.recipe import hadamard_factors

_CACHED = 1 << 16  # elements that a CPU thread takes through all stages at a time


def room_for(x: Tensor, size: int) -> Tensor:
    """An uninitialised matrix with the shape and type of x's transform."""
    return x.new_empty((x.shape[0] + size - 1) // size * size, x.shape[1], dtype=torch.float32)


def transformed(x: Tensor, size: int) -> Tensor:
    """Mix each run of `size` rows, as `hadamard_factors` describes.

    It is no matrix product, whose bits would depend on the device and on torch's settings.
    """
    result, factors = room_for(x, size), _factors(size, x.device)
    step = len(result)
    if x.is_cpu:
        step = _CACHED * torch.get_num_threads() // max(1, size * x.shape[1]) * size
    step = max(step, size)
    spare = torch.empty_like(result[:step])
    for start in range(0, len(result), step):
        part, rows = result[start : start + step], x.detach()[start : start + step]
        # The stages alternate between two buffers, and the last must write to the result.
        source, target = (part, spare[: len(part)])[:: 1 if size.bit_length() % 2 else -1]
        source[: len(rows)], source[len(rows) :] = rows, 0
        source.unflatten(0, (-1, size)).mul_(factors)
        for stage in range(size.bit_length() - 1):
            pairs = len(part) >> stage + 1, 2, x.shape[1] << stage
            (a, b), (sums, differences) = source.view(pairs).unbind(1), target.view(pairs).unbind(1)
            torch.add(a, b, out=sums)
            torch.sub(a, b, out=differences)
            source, target = target, source
    return result


@functools.cache
@torch.inference_mode(False)
def _factors(size: int, device: torch.device) -> Tensor:
    with torch_internals.untraced():
        return torch.tensor(hadamard_factors(size), dtype=torch.float32, device=device)[:, None]
