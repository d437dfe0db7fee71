"""A linear layer whose weight is a DTensor. Each rank quantizes and multiplies its own shards."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_distributed(x: Tensor) -> bool:
    """Whether x is a DTensor. Importing that class is slow, and without it there are none."""
    if type(x) is nn.Parameter:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def linear(
    x: Any, weight: Any, bias: Any, product: Callable[[Tensor, Tensor, None], Tensor]
) -> Tensor:
    """`x @ weight.T + bias` as a DTensor, given the product of plain tensors."""
    from torch.distributed.tensor import DTensor

    if not isinstance(x, DTensor) or x.device_mesh != weight.device_mesh:
        raise TypeError("the weight is a DTensor, so the input must be one on the same mesh")
    pairs = zip(x.placements, weight.placements, strict=True)
    of_x, of_x_grad, of_weight_grad, of_output = zip(
        *(_plan(*pair, x.ndim - 1) for pair in pairs), strict=True
    )
    local = x.redistribute(placements=of_x).to_local(grad_placements=of_x_grad)
    y = product(local, weight.to_local(grad_placements=of_weight_grad), None)
    shape = *x.shape[:-1], weight.shape[0]
    like = y.new_empty(shape, device="meta")
    output: Tensor = DTensor.from_local(
        y, x.device_mesh, of_output, shape=like.shape, stride=like.stride()
    )
    return output if bias is None else output + bias.to(output.dtype)


def _plan(x: Any, weight: Any, last: int) -> tuple[Any, ...]:
    """Along one axis of the mesh, where x goes, and where the gradients and the output then lie."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if weight == Shard(0):  # column-wise: each rank has some of the outputs
        return Replicate(), Partial(), weight, Shard(last)
    if weight == Shard(1):  # row-wise: each rank has some of the inputs
        return Shard(last), Shard(last), weight, Partial()
    if not weight.is_replicate():
        raise TypeError(f"an FP8 Linear cannot take a weight that is placed as {weight}")
    if x.is_shard() and not x.is_shard(last):  # each rank has some of the tokens
        return x, x, Partial(), x
    return (Replicate(),) * 4


def largest_of_ranks(x: Tensor, mesh: Any) -> Tensor:
    """The maximum of each rank's x."""
    from torch.distributed.tensor import DTensor, Partial

    largest: Tensor = DTensor.from_local(x, mesh, [Partial("max")] * mesh.ndim).full_tensor()
    return largest
