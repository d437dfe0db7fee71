"""Checkpoints as files: safetensors, folders, the Hub, and reading and writing in small pieces."""

from fp8kit.checkpoint._files.location import Location
from fp8kit.checkpoint._files.paths import PathLike, expanded
from fp8kit.checkpoint._files.safetensors import FileTensor, RawArray, planned
from fp8kit.checkpoint._files.source import ModelDtype, Source, load

__all__ = [
    "FileTensor",
    "Location",
    "ModelDtype",
    "PathLike",
    "RawArray",
    "Source",
    "expanded",
    "load",
    "planned",
]
