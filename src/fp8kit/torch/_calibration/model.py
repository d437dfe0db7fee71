"""The model that is calibrated, with its linear weights left on disk."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._writing.assignment import Assignment
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.file_linear import FileLinear

EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+|(?<=\.expert_)\d+")


def is_expert(name: str) -> bool:
    """Whether a layer belongs to one expert of a mixture."""
    return bool(EXPERT_NUMBER.search(name))


class Model:
    """Layers go by their names in the checkpoint.

    Attributes:
        assigned: The layers that are to be quantized.
        layers: Those of them that are modules of their own. transformers splits some others.
        linears: All of the model's linear layers.
    """

    module: Any  # of transformers

    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        self.source, self.device = assignment.source, device
        self.assigned = {layer.weight.module: layer for layer in assignment.layers.values()}
        with explained(self.source):
            self.module, self.linears = build(
                self.source, torch.float32, False, device, on_disk=True
            )
        self.layers = {
            name: layer
            for name, layer in self.linears.items()
            if name in self.assigned and isinstance(layer, FileLinear)
        }
        self._arguments = inspect.signature(self.module.forward).parameters
        if self.module.main_input_name != "input_ids":
            raise CheckpointError(
                f"calibration runs a model on text, and a {type(self.module).__name__} reads "
                f"{self.module.main_input_name}: quantize it without calibration"
            )

    @property
    def is_decoder(self) -> bool:
        """Whether it continues a text by itself. BERT's kind can only if it is configured to."""
        config = self.module.config
        is_causal = (
            getattr(config, "is_decoder", True) or "ForCausalLM" in type(self.module).__name__
        )
        return self.module.can_generate() and is_causal and not config.is_encoder_decoder

    def original(self, name: str) -> Tensor:
        """An assigned layer's weight, on the CPU."""
        return torch.from_numpy(self.assigned[name].read())

    def run(self, ids: Tensor, **options: Any) -> Any:
        """transformers' output for a batch of token ids. A decoder beside an encoder copies it."""
        ids = ids.to(self.device)
        options |= {"decoder_input_ids": ids} if self.module.config.is_encoder_decoder else {}
        options |= {"use_cache": False} if "use_cache" in self._arguments else {}
        with explained(self.source):
            return self.module(input_ids=ids, **options)

    def run_without_output(self, ids: Tensor) -> None:
        """The same, sparing the head's product where that is possible."""
        has_head = any(
            layer is self.module.get_output_embeddings() for layer in self.layers.values()
        )
        spare = "logits_to_keep" in self._arguments and not has_head
        self.run(ids, **({"logits_to_keep": 1} if spare else {}))

    @contextlib.contextmanager
    def calling(self, function: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        """For the length of the block, `function` gives each layer's output from name and input."""
        try:
            for name, layer in self.layers.items():
                vars(layer)["forward"] = functools.partial(function, name)
            yield
        finally:
            for layer in self.layers.values():
                vars(layer).pop("forward", None)
