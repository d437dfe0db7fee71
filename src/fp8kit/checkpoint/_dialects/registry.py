"""The list of dialects."""

from typing import Literal

from fp8kit.checkpoint._dialects import comfyui, compressed_tensors, fp8, modelopt, own
from fp8kit.checkpoint._dialects.declaration import UNDECLARED, Declaration
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._results import UnknownMethodError

# Each module has `read(source)`, which returns None unless it recognises the checkpoint, and may
# have a `WRITER` and a `METADATA_KEY`. They are asked in this order, and the first writer that
# suits a folder or a file is the default for it.
_DIALECTS = (own, comfyui, compressed_tensors, fp8, modelopt)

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
    if source.quantization:
        raise UnknownMethodError(
            f"config.json has the quant_method {source.quantization.get('quant_method')!r}; "
            "fp8kit reads compressed-tensors, fp8, mxfp8 and modelopt"
        )
    return UNDECLARED
