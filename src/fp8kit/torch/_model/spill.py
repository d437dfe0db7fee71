"""Keeps what a forward pass saves for its backward pass in a temporary file."""

import contextlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import torch
from torch import Tensor

from fp8kit.torch._model.heap import release_free_memory

_SMALL = 1 << 16  # tensors of fewer bytes stay in memory
_STRIDE = 1 << 26  # the bytes of activations after which free memory is released


class _Spilled(NamedTuple):
    offset: int
    like: Tensor  # on the meta device, and contiguous
    device: torch.device


@contextlib.contextmanager
def activations_in(file: IO[bytes]) -> Iterator[None]:
    """Both passes must run within the block. Memory then does not grow with depth.

    The file is overwritten, which is quicker than making a new one. Unlike activation
    checkpointing, this needs nothing of the model's code.
    """
    end = 0

    def pack(x: Tensor) -> Tensor | _Spilled:
        nonlocal end
        if type(x) is not Tensor or x.nbytes < _SMALL:  # such as a weight
            return x.detach()
        offset, end = end, end + x.nbytes
        _note_passing(file.seek(offset), x.nbytes)
        file.write(_bytes_of(x.detach().cpu().contiguous()))
        return _Spilled(offset, torch.empty(x.shape, dtype=x.dtype, device="meta"), x.device)

    def unpack(saved: Tensor | _Spilled) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        _note_passing(file.seek(saved.offset), saved.like.nbytes)
        file.readinto(_bytes_of(x := torch.empty_like(saved.like, device="cpu")))  # type: ignore[attr-defined]
        return x.to(saved.device)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def _note_passing(offset: int, count: int) -> None:
    if offset // _STRIDE != (offset + count) // _STRIDE:
        release_free_memory()


def _bytes_of(x: Tensor) -> memoryview:
    return x.reshape(-1).view(torch.uint8).numpy().data
