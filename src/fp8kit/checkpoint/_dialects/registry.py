"""The list of dialects."""

import contextlib
from typing import Literal

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects import (
    comfyui,
    compressed_tensors,
    fbgemm,
    fp8,
    gpt_oss,
    mistral,
    modelopt,
    own,
    quark,
)
from fp8kit.checkpoint._dialects.declaration import UNDECLARED, Declaration, block_of
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._results import CheckpointError, UnknownMethodError

# Each module has `read(source)`, which returns None unless it recognises the checkpoint, and may
# have a `WRITER` and a `METADATA_KEY`. They are asked in this order, and the first writer that
# suits a folder or a file is the default for it.
_DIALECTS = (own, comfyui, compressed_tensors, fp8, modelopt, quark, fbgemm, mistral, gpt_oss)

Dialect = Literal["compressed-tensors", "fp8", "comfyui"]

WRITERS: dict[str, Writer] = {d.WRITER.name: d.WRITER for d in _DIALECTS if hasattr(d, "WRITER")}
METADATA_KEYS = [d.METADATA_KEY for d in _DIALECTS if hasattr(d, "METADATA_KEY")]


def writers(*, one_file: bool) -> list[Writer]:
    """The dialects that are one file, or those that are a folder. The first is the default."""
    return [writer for writer in WRITERS.values() if writer.one_file == one_file]


def declaration_of(source: Source) -> Declaration:
    """What a checkpoint says of itself."""
    for dialect in _DIALECTS:
        if isinstance(declaration := dialect.read(source), Declaration):
            return declaration
    if not source.quantization:
        return UNDECLARED
    method = source.quantization.get("quant_method")
    if not any(isinstance(tensor.element, Format) for tensor in source.tensors.values()):
        raise UnknownMethodError(
            f"{source.config_name} has the quant_method {method!r}, and no tensor is FP8"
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
