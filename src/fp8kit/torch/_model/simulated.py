"""A plan as a model that reads text. It is built as `load` builds it, with its matrices on disk."""

import functools
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import FileTensor, Plan
from fp8kit.checkpoint._planning.in_transformers import quietly
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.rough import rough_type

_FEW_CLASSES = 100


class Outputs(NamedTuple):
    """What a model gives for a batch.

    Attributes:
        values: (sequences, positions, width). A classifier has one position for each sequence.
        are_logits: Whether each row stands for a distribution.
    """

    values: Tensor
    are_logits: bool


class SimulatedModel:
    """Every figure that `evaluate` and `calibrate` give comes from one of these.

    Attributes:
        module: transformers' model.
        linears: Its linear layers, by their names in the checkpoint.
    """

    module: Any

    def __init__(
        self,
        plan: Plan,
        device: torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        shared: dict[FileTensor, Tensor] | None = None,
    ) -> None:
        """`shared` holds the wide tensors that other models have read in this dtype."""
        self.plan, self.source, self.device = plan, plan.source, device or torch.device("cpu")
        self._dtype, self._shared = dtype, {} if shared is None else shared
        with explained(self.source), quietly():
            self.module, self.linears = build(plan, dtype, device, True, self._shared)
        self.module.requires_grad_(False)
        arguments = inspect.signature(self.module.forward).parameters.values()
        takes_it = any(x.name == "use_cache" or x.kind == x.VAR_KEYWORD for x in arguments)
        self._options: dict[str, Any] = {"use_cache": False} if takes_it else {}
        if self.module.main_input_name != "input_ids":
            raise CheckpointError(
                f"this runs a model on text, and a {self.class_name} reads "
                f"{self.module.main_input_name}: plain `fp8kit quantize` takes it"
            )

    def under(self, plan: Plan) -> "SimulatedModel":
        """The model of another plan. Wide tensors that both have are in memory once."""
        return SimulatedModel(plan, self.device, self._dtype, self._shared)

    def roughly(self) -> "SimulatedModel":
        """Let wide layers multiply in bfloat16 where that is faster, which is not for figures."""
        for layer in self.module.modules():
            if isinstance(layer, FileLinear):
                layer.product_type = rough_type(self.device, *layer.stored.shape)
        return self

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    @property
    def folder(self) -> Path:
        """Where its tokenizer is."""
        return self.source.folder or self.source.path

    @property
    def vocabulary(self) -> int:
        """The number of token ids that it takes."""
        try:
            return len(self.module.get_input_embeddings().weight)
        except NotImplementedError:  # it has several towers, as CLIP has
            raise CheckpointError(
                f"this runs a model on text alone, which a {self.class_name} does not take: "
                "plain `fp8kit quantize` takes it"
            ) from None

    def window(self, most: int) -> int:
        """The most tokens in one context, up to `most`."""
        limit = self.source.count("max_position_embeddings", "n_positions", "max_seq_len")
        return min(most, limit or most)

    @functools.cached_property
    def is_decoder(self) -> bool:
        """Whether it continues a text by itself.

        Encoders such as BERT have a class that generates too, and look ahead unless told not to.
        """
        if not self.module.can_generate() or self.module.config.is_encoder_decoder:
            return False
        with torch.no_grad():
            first, second = self.outputs(torch.tensor([[1, 2], [1, 3]])).values[:, 0]
        return not (first - second).norm() > 1e-4 * first.norm()

    @functools.cached_property
    def has_one_output(self) -> bool:
        """Whether it gives one row for a whole sequence, as a classifier or a reranker does."""
        ids = torch.arange(16)[None] % self.vocabulary
        with torch.no_grad():
            return not self.is_decoder and self.outputs(ids).values.shape[1] == 1

    def run(self, ids: Tensor, **options: Any) -> Any:
        """transformers' output for a batch of token ids.

        The decoder of a seq2seq model is given the same text, as the answer to predict.
        """
        ids, config = ids.to(self.device), self.module.config
        if config.is_encoder_decoder:
            start = getattr(config, "decoder_start_token_id", None)
            shifted = ids if start is None else nn.functional.pad(ids[:, :-1], (1, 0), value=start)
            options["decoder_input_ids"] = shifted
        with explained(self.source):
            return self.module(input_ids=ids, **self._options | options)

    def outputs(self, ids: Tensor) -> Outputs:
        """Its logits for a batch of token ids, or else its first output."""
        output = self.run(ids)
        logits = getattr(output, "logits", None)
        values = output[0] if logits is None else logits
        # A classifier's KL can be as small as the error of a float32 softmax.
        dtype = torch.float64 if values.shape[-1] <= _FEW_CLASSES else torch.float32
        rows = values.to(dtype).reshape(len(ids), -1, values.shape[-1])
        return Outputs(rows, logits is not None and rows.shape[-1] > 1)
