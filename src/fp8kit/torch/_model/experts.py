"""A mixture's experts, with a module for each matrix where transformers has stacks."""

import functools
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
    """Give these modules of stacked experts the form with Linear layers that transformers has."""
    patches: Any = _APART
    for path in paths:
        kind = patches[type(model.get_submodule(path)).__name__]["module_name"]
        with torch.device("meta"):
            model.set_submodule(path, kind(model.config.get_text_config()))
        vars(model.get_submodule(path))["_was_stacked"] = True


def is_taken_apart(module: nn.Module) -> bool:
    """Whether these are experts from `take_apart`."""
    return vars(module).get("_was_stacked", False) is True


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
