"""The layers that calibration rounds, and a way to stand in for them as the model runs."""

import contextlib
import functools
import re
from collections.abc import Callable, Container, Iterator

from torch import Tensor

from fp8kit.checkpoint._planning import Plan
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.simulated import SimulatedModel

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+|(?<=\.expert_)\d+")


def any_expert(name: str) -> str:
    """One name for this layer in all experts of a mixture. Other layers keep theirs."""
    return _EXPERT_NUMBER.sub("*", name)


def is_expert(name: str) -> bool:
    """Whether this layer is in one of a mixture's experts."""
    return bool(_EXPERT_NUMBER.search(name))


def callable_layers(model: SimulatedModel, names: Container[str]) -> dict[str, FileLinear]:
    """These weights' layers, if they are modules of their own. transformers splits some."""
    layers = (layer for layer in model.linears.values() if isinstance(layer, FileLinear))
    return {layer.stored.name: layer for layer in layers if layer.stored.name in names}


@contextlib.contextmanager
def standing_in(
    model: SimulatedModel, plan: Plan, function: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    """Within the block, `function` gives each layer's output, from its weight's name and input.

    Calibration needs no logits, so an output head that stays wide gets only the last token.
    """
    layers, head = callable_layers(model, plan.layers), model.module.get_output_embeddings()
    with contextlib.ExitStack() as stack:
        if isinstance(head, FileLinear) and head not in layers.values():
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][..., -1:, :]))
        for name, layer in layers.items():
            vars(layer)["forward"] = functools.partial(function, name)
            stack.callback(vars(layer).pop, "forward")
        yield
