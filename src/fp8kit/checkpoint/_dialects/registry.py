"""The list of dialects."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, Literal

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects import (
    auto_round,
    bfl,
    comfyui,
    compressed_tensors,
    fbgemm,
    fp8,
    gpt_oss,
    mistral,
    mlx,
    modelopt,
    own,
    quark,
    torchao,
)
from fp8kit.checkpoint._dialects.declaration import UNDECLARED, Declaration, block_of
from fp8kit.checkpoint._dialects.support import Support
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._results import CheckpointError, UnknownMethodError

# The modules are asked in this order, and the first writer that suits a folder or a file is the
# default for it. Each has `read(source)`, which returns None unless it recognises the checkpoint,
# and may have any of the constants that are gathered below.
_DIALECTS = (
    own,
    comfyui,
    mlx,
    compressed_tensors,
    fp8,
    modelopt,
    quark,
    fbgemm,
    mistral,
    gpt_oss,
    auto_round,
    torchao,
    bfl,  # which declares nothing, and so comes last
)

# The fields by which tools declare that a layer's input must be rotated before its weight applies.
_ROTATION = re.compile(r"rotat|hadamard|spinquant|quarot|transform(?!er)")

Dialect = Literal["compressed-tensors", "fp8", "comfyui", "torchao"]


def _declared(constant: str) -> list[Any]:
    """The value of a constant in each dialect's module that has it."""
    return [getattr(module, constant) for module in _DIALECTS if hasattr(module, constant)]


WRITERS: dict[str, Writer] = {writer.name: writer for writer in _declared("WRITER")}
# What the loaders do with each dialect, by its name. A module may read more than one.
SUPPORT: dict[str, Support] = {k: v for each in _declared("SUPPORT") for k, v in each.items()}
# The loaders that take FP8 weights which have no scale and no declaration.
UNSCALED_LOADERS: tuple[str, ...] = sum(_declared("UNSCALED_LOADERS"), ())
# The keys of a safetensors file's metadata that hold a declaration.
METADATA_KEYS: list[str] = _declared("METADATA_KEY")
# The keys of config.json, outside the quantization config, that are false of a dequantized model.
MODEL_CONFIG_KEYS: tuple[str, ...] = sum(_declared("MODEL_CONFIG_KEYS"), ())
# A regular expression for the tags by which a model card names a dialect, or its tool.
CARD_TAGS: str = "|".join(_declared("CARD_TAGS"))


def writers(*, one_file: bool, model: Source | None = None) -> list[Writer]:
    """The dialects that are one file, or those that are a folder. The first is the default.

    Those for diffusers are listed only for a `model` of that library, and then come first.
    """
    fitting = [writer for writer in WRITERS.values() if writer.one_file == one_file]
    usual = [writer for writer in fitting if writer.library != diffusers.LIBRARY]
    if model and diffusers.is_its_model(model):
        return [*(writer for writer in fitting if writer not in usual), *usual]
    return usual


def undeclaring(metadata: Mapping[str, str]) -> dict[str, str]:
    """A safetensors file's metadata, without any dialect's declaration."""
    keys = {
        *METADATA_KEYS,
        *(key for find in _declared("declaring_keys") for key in find(metadata)),
    }
    return {key: text for key, text in metadata.items() if key not in keys}


def declaration_of(source: Source) -> Declaration:
    """What a checkpoint says of itself."""
    for key, value in source.quantization.items():
        if value and _ROTATION.search(key):
            raise UnknownMethodError(f"the weights were rotated ({key}): fp8kit cannot undo it")
    for dialect in _DIALECTS:
        if isinstance(declaration := dialect.read(source), Declaration):
            return declaration
    if not source.quantization:
        return UNDECLARED
    method = source.quantization.get("quant_method")
    if not any(isinstance(tensor.element, Format) for tensor in source.tensors.values()):
        raise UnknownMethodError(
            f"{source.config_name} has the quant_method {method!r}, in a form that fp8kit does "
            "not read, and no tensor is FP8"
        )
    block = None
    with contextlib.suppress(CheckpointError):  # an unknown method may mean something else by it
        block = block_of(source.quantization.get("weight_block_size"))
    return Declaration(
        str(method),
        reshapes_scales=True,
        has_loader_rules=False,
        is_known=False,
        likely_block=block,
    )
