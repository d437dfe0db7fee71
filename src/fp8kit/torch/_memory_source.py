"""A model in memory, seen as the checkpoint that saving it would give."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries import adopt
from fp8kit._backends.libraries.torch_internals import WRAPPER_NAMES
from fp8kit.checkpoint._planning import FileTensor, InMemory, in_memory
from fp8kit.torch._training import tensor_parallel


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within the wrappers of `torch.compile`, DDP and activation checkpointing."""
    is_parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in model.named_children():
        if name in WRAPPER_NAMES or (is_parallel and name == "module"):
            return unwrapped(child)
    return model


def plain_name(name: str) -> str:
    """A dotted name as it was before parts of the model were compiled or checkpointed."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def memory_source(model: Any, folder: Path) -> InMemory:
    """`folder` receives the model's configuration. Origins are names in `state_dict`."""
    state = {
        plain_name(name): x
        for name, x in model.state_dict().items()
        if name.rpartition(".")[2] != "amax_history"
    }
    if any(tensor_parallel.is_distributed(x) or x.is_meta for x in state.values()):
        raise TypeError("the model's weights are not all here: load a full state_dict into a copy")
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise TypeError("the model has adapters: merge them first, or save them with peft")
    places = {name: name for name in state}
    if hasattr(model, "save_pretrained") and hasattr(model, "all_tied_weights_keys"):
        state, places = _as_transformers_saves(model, state, folder)
    tensors = [
        FileTensor(
            name, adopt(x).element, tuple(x.shape), x.nbytes, memory=functools.partial(_bytes, x)
        )
        for name, each in state.items()
        for x in [each.contiguous()]
    ]
    return in_memory(folder, tensors, places)


def _as_transformers_saves(
    model: Any, state: dict[str, Tensor], folder: Path
) -> tuple[dict[str, Tensor], dict[str, str]]:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    state = remove_tied_weights_from_state_dict(state, model)
    stored = revert_weight_conversion(model, state)
    # A matrix that is only renamed keeps its memory. Stacks are split, so each is traced by itself.
    by_memory = {(x.data_ptr(), x.shape): name for name, x in state.items()}
    places = {name: by_memory.get((x.data_ptr(), x.shape), "") for name, x in stored.items()}
    for name, stack in state.items():
        if stack.dim() == 3 and ".experts." in name:
            places |= dict.fromkeys(revert_weight_conversion(model, {name: stack.to("meta")}), name)
    return stored, places


def _bytes(x: Tensor, start: int, end: int) -> Any:
    return x.reshape(-1).view(torch.uint8)[start:end].cpu().numpy()
