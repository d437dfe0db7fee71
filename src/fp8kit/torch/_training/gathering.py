"""Has FSDP2 gather a weight as codes.

The ranks agree on each block's largest magnitude, and each quantizes its own rows. After the
gather the weight is widened again, with each block's largest element restored. The layer then
quantizes it as usual, and finds the same scales and codes as it would in the original.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed, nn

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.torch import TORCH
from fp8kit._backends.libraries.torch_internals import pytree
from fp8kit._backends.protocol import Operand, Parts
from fp8kit._ops.casts import decode, encode
from fp8kit._ops.scaling import quantize
from fp8kit._spec import geometry
from fp8kit._spec.recipe import ROLES, Recipe
from fp8kit._spec.scheme import Scheme, is_plain
from fp8kit.torch._training import tensor_parallel
from fp8kit.torch._training.delayed import scale_basis
from fp8kit.torch._training.quantizing import OBSERVERS, watch_key_of

# The ops by which torch copies, moves and shards a parameter. Their results stay `Gathered`.
_KEPT = {"_pin_memory", "_to_copy", "alias", "as_strided", "clone", "detach", "empty_like"}
_KEPT |= {"new_empty", "new_zeros", "slice", "split", "view"}
_OWN_ATTRIBUTES = {"plain", "_is_param"}  # others are the user's, and stay with the parameter


def require_gatherable(recipe: Recipe) -> None:
    """Raise unless one copy of a weight's codes serves both of its products."""
    scheme = recipe.weight
    is_square = scheme and is_plain(scheme) and scheme == geometry.permuted(scheme, (1, 0))
    if not (is_square and recipe.weight_rounding in ("nearest_even", "nearest_away")):
        raise ValueError(
            "gather='fp8' needs weights that are rounded to nearest, with one scale or in square "
            "blocks, as in 'current', 'delayed' and 'blockwise'. Others would be gathered twice. "
            "It takes neither packed weights nor e4m3fn scales, so not 'nvfp4'"
        )


def set_gathering(layer: nn.Linear, as_codes: bool) -> None:
    """Mark a layer's weight, or unmark it. The parameter stays the same object."""
    weight = layer.weight
    if as_codes == isinstance(weight, Gathered):
        return
    if tensor_parallel.is_distributed(weight):
        raise ValueError("gather='fp8' must be chosen before the model is sharded")
    plain = weight.plain if isinstance(weight, Gathered) else Gathered(weight.detach())
    new = nn.Parameter(plain, weight.requires_grad)
    new.grad = weight.grad
    vars(new).update({name: x for name, x in vars(weight).items() if name not in _OWN_ATTRIBUTES})
    torch.utils.swap_tensors(weight, new)
    if as_codes:
        layer.register_state_dict_post_hook(_save_plain)


def _save_plain(layer: nn.Linear, state: dict[str, Any], prefix: str, _: object) -> None:
    """Keep `state_dict` free of the wrapper, with the same memory."""
    weight = state[key := f"{prefix}weight"]
    if isinstance(weight, Gathered):
        state[key] = weight.plain
    elif tensor_parallel.is_distributed(weight) and isinstance(
        local := weight.to_local(), Gathered
    ):
        layout = {"shape": weight.shape, "stride": weight.stride()}
        state[key] = weight.from_local(local.plain, weight.device_mesh, weight.placements, **layout)


class _Sent(NamedTuple):
    """What FSDP2 carries from before a gather to after it. `scale` and `amax` are by block."""

    layer: Any
    shape: Sequence[int]
    block: Sequence[int]
    scale: Tensor
    amax: Tensor


class Gathered(Tensor):
    """A wide weight like any other, with the two methods that FSDP2 looks for."""

    plain: Tensor
    __torch_function__ = torch_internals.no_torch_function

    def __new__(cls, plain: Tensor) -> Self:
        place: dict[str, Any] = {"dtype": plain.dtype, "device": plain.device}
        self = torch_internals.tensor_without_storage(
            cls, plain.shape, plain.stride(), plain.storage_offset(), **place
        )
        self.plain = plain
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Gathered({self.plain})"

    # What follows bypasses `__torch_dispatch__`, and would reach a wrapper that has no memory.
    @property
    def data(self) -> Tensor:
        return Gathered(self.plain.data)

    @data.setter
    def data(self, values: Tensor) -> None:
        plain = (values.plain if isinstance(values, Gathered) else values).data
        vars(Tensor.__base__)["data"].__set__(self, Gathered(plain))
        self.plain = plain

    def share_memory_(self) -> Self:
        self.plain.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.plain.is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.detach().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.plain.tolist()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: object) -> "Gathered":
        return Gathered(parts["plain"])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        given, settings = pytree.tree_map_only(cls, lambda x: x.plain, (arguments, options or {}))
        result = op(*given, **settings)
        return (
            pytree.tree_map_only(Tensor, cls, result)
            if op.overloadpacket.__name__ in _KEPT
            else result
        )

    @torch.no_grad()
    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Sequence[int], strides: object, layer: Any, policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        """This rank's codes, padded to an even share of the rows, and all blocks' scales."""
        if self.shape[1] != shape[1]:
            raise ValueError("gather='fp8' needs weights that are sharded by rows")
        scheme, share = layer.recipe.weight, -(-shape[0] // mesh.size())
        first = mesh.get_local_rank() * share
        count = max(0, min(share, shape[0] - first))
        x = self.plain[:count].to(policy.param_dtype or self.dtype).float()
        block = geometry.block_shape(scheme, tuple(shape))
        amax = _block_maxima(x, first, shape[0], block)
        if history := layer._history:
            # Each rank decodes all ranks' codes, so their scales must agree even if histories do
            # not, as after a checkpoint that only one rank has read.
            peaks = history.peaks_for_call(history.peaks, "weight", layer.training)
            peak = peaks[ROLES.index("weight")].to(x.device).expand_as(amax)
            peak, amax = _largest_of_ranks(torch.stack([peak, amax]), mesh)
            basis = scale_basis(peak, amax, layer.training)
        else:
            basis = amax = _largest_of_ranks(amax, mesh)
        per_element = Scheme(
            scheme.format, (1, 1), scale_format=scheme.scale_format, scale_rule=scheme.scale_rule
        )
        scale = quantize(basis, per_element).scale.float()
        scales = _expanded(scale, first, x.shape, block)
        quotients = (x / scales).nan_to_num(0)
        codes = x.new_zeros(share, shape[1], dtype=torch.uint8)
        codes[:count] = encode(
            quotients, scheme.format, rounding=layer.recipe.weight_rounding, overflow="saturate"
        )
        # The layer only sees the weight after this rounding, so `watch` is told of it here.
        for observe in OBSERVERS.get(watch_key_of(layer), ()):
            data = Operand(codes[:count], scheme.format, TORCH)
            observe(
                "weight", x, Parts(data, scales.expand_as(x), Scheme(scheme.format, (1, 1))), False
            )
        return (codes,), _Sent(layer, shape, block, scale, amax)

    @torch.no_grad()
    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], sent: _Sent, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The whole weight, wide again."""
        layer, shape, block, scale, amax = sent
        if out is None and torch_internals.is_resharded_to_fewer_ranks(layer):  # the first gather
            raise ValueError(
                "FSDP2 cannot reshard a weight of gather='fp8' to a smaller group of ranks: "
                "pass reshard_after_forward=True or False, or convert with gather='wide'"
            )
        _keep_for_this_stream(scale, amax)
        elements = decode(gathered[0][: shape[0]], layer.recipe.weight.format)
        largest = _block_maxima(elements, 0, shape[0], block)
        scale, amax, largest = (_expanded(x, 0, shape, block) for x in (scale, amax, largest))
        weight = torch.where(elements.abs() == largest, amax.copysign(elements), elements * scale)
        if out is None:
            return (weight := weight.to(dtype)), (weight,)
        # Autograd has saved `out`, and must not see it change.
        return (out.to_local() if tensor_parallel.is_distributed(out) else out).data.copy_(weight)


def _largest_of_ranks(x: Tensor, mesh: Any) -> Tensor:
    distributed.all_reduce(x, distributed.ReduceOp.MAX, mesh.get_group())
    return x


def _keep_for_this_stream(*tensors: Tensor) -> None:
    """Keep the tensors' memory from reuse until the current stream has finished with it.

    FSDP2 runs `fsdp_pre_all_gather` on a stream of its own, and drops its results as soon as
    `fsdp_post_all_gather` has queued its work. The next layer's gather would overwrite them.
    """
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def _block_maxima(rows: Tensor, first: int, height: int, block: Sequence[int]) -> Tensor:
    """The amax that a run of a matrix's rows gives each of its blocks. NaN counts as Inf."""
    sizes = nn.functional.pad(rows.abs(), (0, -rows.shape[1] % block[1]))
    along = sizes.unflatten(1, (sizes.shape[1] // block[1], block[1])).amax(2)
    bands = _block_indices(first, len(rows), block[0], rows)[:, None].expand_as(along)
    grid: Tensor = along.new_zeros(-(-height // block[0]), along.shape[1])
    return grid.scatter_reduce(0, bands, along.nan_to_num(math.inf, math.inf), "amax")


def _expanded(grid: Tensor, first: int, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """A value for each block, spread so as to broadcast over a run of rows."""
    if grid.numel() == 1:
        return grid
    rows = grid[_block_indices(first, shape[0], block[0], grid)]
    return rows[:, _block_indices(0, shape[1], block[1], grid)]


def _block_indices(first: int, count: int, size: int, like: Tensor) -> Tensor:
    """Along one axis, the block that each of `count` places from `first` on lies in."""
    return torch.arange(first, first + count, device=like.device) // size
