"""The stacked experts of transformers, trained through the grouped product."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._spec.recipe import Recipe
from fp8kit.torch._training import tensor_parallel, tensor_scales
from fp8kit.torch._training.grouped import grouped
from fp8kit.torch._training.product import result_dtype, scaling_for
from fp8kit.torch._training.quantizing import watch_key_of
from fp8kit.torch._training.tensor_scales import TensorScales

_SCALES = "_fp8kit_tensor_scales"  # an attribute of the module, which pickles hold


def is_convertible(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, and keeps its weights in stacks."""
    return (
        hasattr(module, "_apply_gate")
        and hasattr(module, "is_transposed")
        and isinstance(getattr(module, "down_proj", None), nn.Parameter)
        and ("forward" not in vars(module) or recipe_in(module) is not None)
    )


def convert(module: nn.Module, recipe: Recipe) -> None:
    """Replace the module's `forward`. Scales are never delayed, as an expert's tokens vary."""
    vars(module)["forward"] = functools.partial(
        forward, module, dataclasses.replace(recipe, history=0)
    )
    if tensor_scales.has_scaled_inputs(recipe):
        vars(module)[_SCALES] = {name: TensorScales(True) for name in stack_names(module)}
    else:
        scales_in(module).clear()


def restore(module: nn.Module) -> None:
    """Undo `convert`."""
    del vars(module)["forward"]
    scales_in(module).clear()


def scales_in(module: nn.Module) -> dict[str, TensorScales]:
    """By the name of each stack whose inputs have a tensor scale."""
    return getattr(module, _SCALES, {})


def recipe_in(module: nn.Module) -> Recipe | None:
    """The recipe of a module of experts, if it has been converted."""
    own = vars(module).get("forward")
    return own.args[1] if isinstance(own, functools.partial) and own.func is forward else None


def stack_names(module: nn.Module) -> list[str]:
    """The parameters of a module of experts that hold a matrix for each expert."""
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def forward(
    module: Any,
    recipe: Recipe,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """What the module's own `forward` computes, with each expert's products in FP8."""
    if tensor_parallel.is_distributed(module.down_proj) or getattr(
        module, "_is_expert_parallel", False
    ):
        raise TypeError(
            "FP8 experts cannot be split among ranks, except by FSDP2: name them in skip"
        )
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(module.down_proj.shape[0], device=chosen.device)
    offsets = torch.searchsorted(chosen, numbers, right=True)
    watch_key = watch_key_of(module)

    def project(name: str, x: Tensor) -> Tensor:
        stack = getattr(module, name)
        weights = stack.mT if module.is_transposed else stack
        key, scales = watch_key and f"{watch_key}.{name}", scales_in(module).get(name)
        record = None if scales is None else scales.input_record(x)
        scaling = scaling_for(recipe, x, watch_key=key, input_amax=record)
        y = grouped(x, weights, offsets, scaling, result_dtype(x, weights))
        return y + getattr(module, f"{name}_bias")[chosen].to(y.dtype) if module.has_bias else y

    x = hidden_states[order // top_k_index.shape[-1]]
    if module.has_gate:
        y = project("down_proj", module._apply_gate(project("gate_up_proj", x)))
    else:
        y = project("down_proj", module.act_fn(project("up_proj", x)))
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, chosen)
    by_token: Tensor = y[order.argsort()].unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)
