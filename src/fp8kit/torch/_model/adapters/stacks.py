"""The LoRA matrices of experts, as peft holds them for stacks and as it does for single layers.

For E experts of rank R, a stack's A has E * R rows, expert by expert. Its B has R * E columns, rank
by rank. An expert's gate and up projections share a stack: their As lie one below the other, and
their Bs along a diagonal. Zeros fill the places of layers with no adapter or a lower rank.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch_internals import without_wrappers
from fp8kit.torch._model.experts import Experts, is_taken_apart

State = dict[str, Tensor]
PEFT_PREFIX = "base_model.model."  # what peft puts before the names in a model


class Stack(NamedTuple):
    """The layers that are one 3-D parameter in the dequantized model.

    Attributes:
        path: That of the module of experts.
        name: The parameter's name in that module.
        members: The names of each expert's layers, in the order of their rows.
        is_flipped: Whether the parameter holds transposes, which peft takes for plain matrices.
    """

    path: str
    name: str
    experts: Any
    members: tuple[str, ...]
    is_flipped: bool

    @property
    def parameter(self) -> str:
        return f"{self.path}.{self.name}"

    def layers(self) -> Iterator[tuple[str, Any]]:
        for number, expert in enumerate(self.experts):
            for member in self.members:
                yield f"{self.path}.{number}.{member}", getattr(expert, member)


def plain_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Modules, by the names that they have without peft's and torch's wrappers."""
    return ((without_wrappers(path), module) for path, module in model.named_modules())


def prefix_of(state: State) -> str:
    return PEFT_PREFIX if any(key.startswith(PEFT_PREFIX) for key in state) else ""


def stacks_in(model: nn.Module) -> list[Stack]:
    """In the order of the dequantized model's parameters."""
    found = []
    for path, module in plain_modules(model):
        if isinstance(module, Experts):
            *first, last = (name for name, _ in module[0].named_children())
        elif is_taken_apart(module):
            first, last = ["gate_proj", "up_proj"], "down_proj"
        else:
            continue
        is_flipped = not isinstance(module, Experts)
        name = "gate_up_proj" if len(first) > 1 else "up_proj"
        found.append(Stack(path, name, module, tuple(first), is_flipped))
        found.append(Stack(path, "down_proj", module, (last,), is_flipped))
    return found


class _Block(NamedTuple):
    """Where one layer's matrices lie among its expert's."""

    layer: str
    expert: int
    rows: slice
    ranks: slice
    scaling: float


class StackedLora(NamedTuple):
    """One adapter on one stack.

    Attributes:
        module: The name under which peft saves its matrices.
        alpha: The config's own where possible, so that editing that scales every layer alike.
        scaling: The stack has only one. A layer with another has the ratio in its B.
        features: The sizes of an expert's output and input.
    """

    stack: Stack
    module: str
    blocks: list[_Block]
    rank: int
    alpha: float
    scaling: float
    features: tuple[int, int]

    def join(self, state: State, prefix: str) -> None:
        """Replace the layers' matrices in `state` with the stack's."""
        like = state[_keys(prefix + self.blocks[0].layer)[0]]
        count, (rows, columns) = len(self.stack.experts), self.features
        is_rescaled = any(block.scaling != self.scaling for block in self.blocks)
        dtype = torch.promote_types(like.dtype, torch.float32) if is_rescaled else like.dtype
        a = like.new_zeros(count, self.rank, columns, dtype=dtype)
        b = like.new_zeros(count, rows, self.rank, dtype=dtype)
        for block in self.blocks:
            down, up = (state.pop(key).detach() for key in _keys(prefix + block.layer))
            a[block.expert, block.ranks] = down
            b[block.expert, block.rows, block.ranks] = up.to(dtype) * (block.scaling / self.scaling)
        a, b = (b.mT, a.mT) if self.stack.is_flipped else (a, b)
        matrices = a.flatten(0, 1).contiguous(), b.permute(1, 2, 0).flatten(1).contiguous()
        state.update(zip(_keys(prefix + self.module), matrices, strict=True))

    def split(self, state: State, prefix: str) -> None:
        """Undo `join`. `state` stays as it is if its matrices do not fit the layers."""
        keys, count = _keys(prefix + self.module), len(self.stack.experts)
        rows, columns = self.features[:: -1 if self.stack.is_flipped else 1]
        shapes = [state[key].shape for key in keys if key in state]
        if shapes != [(count * self.rank, columns), (rows, self.rank * count)]:
            return
        a = state[keys[0]].unflatten(0, (count, self.rank))
        b = state[keys[1]].unflatten(1, (self.rank, count)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if self.stack.is_flipped else (a, b)
        rest, parts = b.clone(), {}
        for block in self.blocks:
            down, up = _keys(prefix + block.layer)
            parts[down] = a[block.expert, block.ranks].clone(memory_format=torch.contiguous_format)
            parts[up] = b[block.expert, block.rows, block.ranks].contiguous()
            if block.scaling:
                parts[up] = parts[up] / (block.scaling / self.scaling)
                rest[block.expert, block.rows, block.ranks] = 0
        if not rest.any():
            del state[keys[0]], state[keys[1]]
            state.update(parts)


def stacked_loras(model: nn.Module, adapter: str, config: Any) -> list[StackedLora]:
    """What this adapter of a model's experts is on each stack that it touches."""
    found: list[StackedLora] = []
    for stack in stacks_in(model):
        if not (blocks := list(_blocks(stack, adapter, config))):
            continue
        if found and found[-1].stack.path == stack.path:
            # peft wraps the module once for each parameter, and the first wrapper is the inner one.
            found[-1] = found[-1]._replace(module=f"{stack.path}.base_layer")
        layer = dict(stack.layers())[blocks[0].layer]
        features = layer.out_features * len(stack.members), layer.in_features
        rank = max(block.ranks.stop for block in blocks)
        alpha = config.lora_alpha or 1
        scaling = alpha / rank_divisor(config, rank)
        found.append(StackedLora(stack, stack.path, blocks, rank, alpha, scaling, features))
    return found


def rank_divisor(config: Any, rank: int) -> float:
    """LoRA's scaling is its alpha divided by this."""
    return math.sqrt(rank) if config.use_rslora else rank


def _blocks(stack: Stack, adapter: str, config: Any) -> Iterator[_Block]:
    used = [0] * len(stack.experts)
    for at, (name, layer) in enumerate(stack.layers()):
        if adapter in getattr(layer, "lora_A", ()):
            expert, member = divmod(at, len(stack.members))
            rank, height = layer.r[adapter], layer.out_features
            rows = slice(member * height, (member + 1) * height)
            ranks = slice(used[expert], used[expert] + rank)
            used[expert] += rank
            scaling = layer.lora_alpha[adapter] / rank_divisor(config, rank)
            yield _Block(name, expert, rows, ranks, scaling)


def _keys(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def joined(model: Any, adapter: str, state: State) -> State:
    """An adapter's state for the dequantized model."""
    state, prefix = dict(state), prefix_of(state)
    for lora in stacked_loras(model, adapter, model.peft_config[adapter]):
        lora.join(state, prefix)
    return state


def taken_apart(model: nn.Module, adapter: str, config: Any, state: State) -> State:
    """An adapter's state for this model's layers, from either form."""
    state, prefix, stacks = dict(state), prefix_of(state), stacks_in(model)
    # A config that still names stacks is not from a quantized model, and has their scalings.
    if not targeted_stacks(config, stacks):
        for lora in stacked_loras(model, adapter, config):
            lora.split(state, prefix)
    for stack in stacks:
        modules = prefix + stack.path, f"{prefix}{stack.path}.base_layer"
        if any(key in state for module in modules for key in _keys(module)):
            raise ValueError(
                f"the adapter of {stack.path} is for stacked experts, and does not fit a quantized "
                "model's layers: run `fp8kit dequantize`, and load it onto the result"
            )
    return state


def targeted_stacks(config: Any, stacks: list[Stack]) -> set[str]:
    """Those of a config's `target_parameters` that name stacks."""
    targets = getattr(config, "target_parameters", None) or ()
    return {t for t in targets if any(f".{s.parameter}".endswith(f".{t}") for s in stacks)}
