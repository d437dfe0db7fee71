"""`load`: an FP8 checkpoint as a model that runs."""

from typing import Any, get_args

import torch

from fp8kit._backends.libraries.torch import dtype_for
from fp8kit._spec.elements import FloatLike
from fp8kit._spec.options import require_choice
from fp8kit._spec.spellings import type_name
from fp8kit.checkpoint._planning import Location, ModelDtype, PathLike, read_plan
from fp8kit.torch._requirements import require_transformers, usable_device


def load(
    path: PathLike,
    *,
    dtype: FloatLike = "float32",
    activations: bool = False,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
) -> Any:
    """A transformers model whose frozen linear weights stay in FP8. Needs `[models]`.

    A tensor that is missing, misshapen or has no place in the model raises `CheckpointError`, and
    so does a scale that is NaN or Inf. NaN in a weight spreads to the outputs, as in any model.
    No code that comes with a checkpoint is ever run.

    Args:
        path: A folder or a name on the Hub, in any dialect that `fp8kit.checkpoint.open` reads.
        dtype: That of the activations and the other tensors: float32, bfloat16 or float16.
        activations: Whether to quantize each layer's input, and the attention cache, as the
            checkpoint declares.
        device: Where the model goes, by default the CPU. FP8 layers go there one at a time.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder that holds the model.
        file: The one file to read, if a folder holds several models.

    >>> import tempfile, transformers, fp8kit.checkpoint
    >>> config = transformers.LlamaConfig(vocab_size=9, hidden_size=64, num_hidden_layers=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     transformers.LlamaForCausalLM(config).save_pretrained(f"{folder}/wide")
    ...     _ = fp8kit.checkpoint.quantize(f"{folder}/wide", f"{folder}/fp8")
    ...     model = load(f"{folder}/fp8")
    >>> model.model.layers[0].mlp.up_proj.scaled.data.dtype
    torch.float8_e4m3fn
    """
    wide = type_name(dtype) or repr(dtype)
    require_choice("dtype", wide, get_args(ModelDtype))
    if not isinstance(activations, bool):
        raise TypeError(f"activations must be True or False; got {activations!r}")
    place = usable_device(device)  # before any download
    require_transformers("load")
    from fp8kit.torch._model.build import build
    from fp8kit.torch._model.vocabulary import keep_in_16_bits

    plan, _ = read_plan(Location(path, revision, subfolder, file), activations)
    try:
        model = build(plan, dtype_for(wide), place)[0]
    finally:
        plan.source.require_unchanged()
    if model.device.type == "cpu":
        keep_in_16_bits(model)
    return model
