"""A mixture's experts, with a module for each matrix where transformers has stacks."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as _APART


def is_separable(module: nn.Module) -> bool:
    """Whether these are stacked experts that compute what `Experts` does."""
    stacks = {name for name, _ in module.named_parameters()}
    return (
        hasattr(module, "_apply_gate")
        and stacks in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
        and not (module.is_transposed or getattr(module, "has_post_expert_norm", False))
    )


def take_apart(model: PreTrainedModel, paths: Iterable[str]) -> None:
    """Give these modules of stacked experts the form with Linear layers that transformers has.

    Those that `Experts` will replace are readied for peft, whose adapters only the model knows.
    """
    if any(map(is_separable, model.modules())):
        model.register_load_state_dict_pre_hook(_load_adapters)  # type: ignore[no-untyped-call]
    patches: Any = _APART
    for path in paths:
        kind = patches[type(model.get_submodule(path)).__name__]["module_name"]
        with torch.device("meta"):
            model.set_submodule(path, kind(model.config.get_text_config()))


def stored_apart(model: PreTrainedModel, names: Iterable[str]) -> list[str]:
    """The modules that `take_apart` can change, if the checkpoint has a matrix for each expert."""
    if not any(".experts.0." in name for name in names):
        return []
    modules = model.named_modules()
    return [p for p, m in modules if type(m).__name__ in _APART and not is_separable(m)]


class Experts(nn.ModuleList):
    """Each expert's layers are those that feed the activation, in order, and then the last."""

    _activate: Callable[[Tensor], Tensor]

    def __init__(self, stacked: nn.Module, experts: list[dict[str, nn.Module]]) -> None:
        super().__init__(map(nn.ModuleDict, experts))
        for name, _ in list(stacked.named_parameters()):
            delattr(stacked, name)
        # A bound method would pickle under its function's name, which its class need not have.
        gate = functools.partial(type(stacked)._apply_gate, stacked)  # type: ignore[attr-defined]
        # Not a child, since children are experts.
        self.__dict__["_activate"] = gate if stacked.has_gate else stacked.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for number in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == number)
            *first, last = self[number].children()
            x = hidden_states[tokens]
            y = last(self._activate(torch.cat([layer(x) for layer in first], -1)))
            total.index_add_(0, tokens, y.float() * top_k_weights[tokens, ranks, None].float())
        return total.to(hidden_states.dtype)


def _load_adapters(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give each expert its own LoRA matrices again.

    On loading, peft stacks them to suit transformers' experts, and would then leave them out.
    """
    adapters = list(getattr(model, "peft_config", ()))
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            _unstack_adapters(module, adapters, state, f"{prefix}{path}.")


def _unstack_adapters(
    experts: Any, adapters: list[str], state: dict[str, Tensor], prefix: str
) -> None:
    stacked = re.compile(rf"{re.escape(prefix)}(?:base_layer\.)*lora_A\.(?:.+\.)?weight")
    for key in list(filter(stacked.fullmatch, state)):
        a, b = state.pop(key), state.pop(key.replace(".lora_A.", ".lora_B."))
        if len(adapters) > 1:  # peft's keys need not say which it is loading
            raise ValueError(f"quantized experts load only one adapter; got {adapters}")
        *first, last = experts[0]
        found = [
            parts
            for adapter in adapters
            for names in (first, [last])
            if (parts := _adapters_apart(experts, names, adapter, a, b))
        ]
        if len(found) != 1:
            raise ValueError(
                f"the adapter of {prefix[:-1]} is for stacked experts, and a quantized model has "
                "layers for each: run `fp8kit dequantize`, and load it onto the result"
            )
        state |= {prefix + name: matrix for name, matrix in found[0].items()}


def _adapters_apart(
    experts: Any, names: list[str], adapter: str, a: Tensor, b: Tensor
) -> dict[str, Tensor]:
    """These layers' matrices, or none if `a` and `b` are not what peft stacks of them."""
    layers = [experts[0][name] for name in names]
    ranks = [getattr(layer, "r", {}).get(adapter, 0) for layer in layers]
    widths, depth = [layer.out_features for layer in layers], len(experts) * sum(ranks)
    if (a.shape, b.shape) != ((depth, layers[0].in_features), (sum(widths), depth)):
        return {}
    a, b = a.unflatten(0, (len(experts), -1)), b.unflatten(1, (-1, len(experts)))
    parts = {}
    for expert in range(len(experts)):
        bands = b[..., expert].split(widths)
        blocks = [band.split(ranks, 1)[number] for number, band in enumerate(bands)]
        if not torch.equal(torch.block_diag(*blocks), b[..., expert]):
            return {}
        for name, down, up in zip(names, a[expert].split(ranks), blocks, strict=True):
            parts[f"{expert}.{name}.lora_A.{adapter}.weight"] = down
            parts[f"{expert}.{name}.lora_B.{adapter}.weight"] = up
    return parts
