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
    (height, width), x = result.shape, x.detach()
    if not result.numel():
        return result
    step = height
    if x.is_cpu:
        step = min(height, max(1, _CACHED * torch.get_num_threads() // (size * width)) * size)
    # The stages alternate between two buffers, but the last one writes to the result.
    buffers, count = result.new_empty(2, step, width), size.bit_length() - 1
    sources = [_halves(buffers[stage % 2], stage) for stage in range(count)]
    targets = [_halves(buffers[1 - stage % 2], stage) for stage in range(count - 1)]
    first, runs = buffers[0], buffers[0].unflatten(0, (-1, size))
    for start in range(0, height, step):
        start = min(start, height - step)  # the last part may overlap the one before
        rows = x[start : start + step]
        if rows.shape[0] == step:
            first.copy_(rows)
        else:
            first.zero_()[: rows.shape[0]] = rows
        runs.mul_(factors)
        last = _halves(result[start : start + step], count - 1)
        for (a, b), (sums, differences) in zip(sources, (*targets, last), strict=True):
            torch.add(a, b, out=sums)
            torch.sub(a, b, out=differences)
    return result


def _halves(x: Tensor, stage: int) -> tuple[Tensor, ...]:
    """The first and the second of each two rows that lie `2**stage` apart."""
    return x.view(-1, 2, x.shape[1] << stage).unbind(1)


@functools.cache
@torch.inference_mode(False)
def _factors(size: int, device: torch.device) -> Tensor:
    with torch_internals.untraced():
        return torch.tensor(hadamard_factors(size), dtype=torch.float32, device=device)[:, None]
