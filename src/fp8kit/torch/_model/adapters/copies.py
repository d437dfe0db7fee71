"""Quantized layers that peft copies or saves whole. An adapter holds only wide tensors."""

import copy
from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from fp8kit._bridges.verbs import dequantize
from fp8kit.torch._model.adapters.stacks import State, plain_modules, prefix_of
from fp8kit.torch._model.inputs import round_input
from fp8kit.torch._model.linear import FrozenLinear


def widened(module: nn.Module) -> nn.Module:
    """This module, with an ordinary layer in place of each quantized one. peft unfreezes them."""
    if not isinstance(module, FrozenLinear):
        for name, child in module.named_children():
            if (wide := widened(child)) is not child:
                module.register_module(name, wide)
        return module
    layer = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(_values(module), requires_grad=False)
    layer.bias = module.bias
    if module.activations:
        round_input(layer, module.activations)
    return layer.train(module.training)


def with_wide_copies(model: Any, state: State) -> State:
    """Earlier releases saved the codes and scales of these copies. Give their weights instead."""
    state, prefix = dict(state), prefix_of(state)
    for path, wrapper in plain_modules(model):
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        for name, layer in wrapper.original_module.named_modules(prefix=prefix + path):
            if isinstance(layer, FrozenLinear) and f"{name}.codes" in state:
                keys = (key for key in layer.state_dict() if key != "bias")
                saved = copy.deepcopy(layer)
                saved.load_state_dict({k: state.pop(f"{name}.{k}") for k in keys}, strict=False)
                state[f"{name}.weight"] = _values(saved)
    return state


def without_codes(model: Any, state: State) -> State:
    """peft saves an adapted head's own tensors too. Frozen codes would fit no other model."""
    prefix = prefix_of(state).removesuffix(".")
    layers = (
        each for each in model.named_modules(prefix=prefix) if isinstance(each[1], FrozenLinear)
    )
    frozen = {name for path, layer in layers for name, _ in layer.named_buffers(path)}
    return {key: tensor for key, tensor in state.items() if key not in frozen}


def _values(layer: FrozenLinear) -> Tensor:
    values: Tensor = dequantize(layer.scaled, dtype=layer.weight.dtype)
    return values
