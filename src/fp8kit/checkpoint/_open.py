"""`open`: a checkpoint as a lazy mapping."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec.elements import WIDE
from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint, parse
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, load
from fp8kit.checkpoint._files.stamps import require_unchanged
from fp8kit.checkpoint._results import CheckpointError


def open(
    path: PathLike,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
) -> Mapping[str, Any]:
    """A checkpoint of any dialect, as a mapping from names to NumPy arrays and `ScaledArray`s.

    Only headers are read now, and a tensor each time that it is looked up; no file is held open. A
    weight's scale is part of its `ScaledArray` and has no key of its own, nor have a dialect's
    markers. FP8 tensors without a scale are plain arrays, and so are the scales of activations.
    A missing, orphaned or misshapen scale raises `CheckpointError`.

    Args:
        path: A folder, a safetensors file or a name on the Hub.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder that holds the model.
        file: The one file to read, if a folder holds several models.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/a.safetensors", {"w": fp8kit.quantize([[1.0, 2.0]])})
    ...     dict(checkpoint.open(f"{folder}/a.safetensors"))
    {'w': ScaledArray(shape=(1, 2), scheme=Scheme('float8_e4m3fn', (1, -1)))}
    """
    return _Tensors(parse(load(Location(path, revision, subfolder, file))).require_values())


class _Tensors(Mapping[str, Any]):
    def __init__(self, parsed: ParsedCheckpoint) -> None:
        self._path = parsed.source.path
        self._stamps = parsed.source.stamps
        inputs = [layer.input_scale for layer in parsed.layers.values() if layer.input_scale]
        scales = {scale.name: scale for scale in inputs + parsed.cache_scales}
        self._entries = dict(sorted({**parsed.layers, **parsed.plain, **scales}.items()))

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if isinstance(entry, Layer):
            data = entry.packed_codes() if entry.scheme.packed else self._array(entry.weight)
            whole = np.array(entry.factor, np.float32) if entry.tensor_scale else None
            return ScaledArray(data, self._array(entry.scale), entry.scheme, tensor_scale=whole)
        assert isinstance(entry, FileTensor)
        return self._array(entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self._path)!r} with {len(self)} tensors>"

    def _array(self, tensor: FileTensor) -> Any:
        element = tensor.element
        if not (isinstance(element, Format) or element in WIDE or element == "C64"):
            raise CheckpointError(f"{tensor.name} is packed as {element}, which fp8kit cannot read")
        try:
            words = tensor._replace(element="uint64" if element == "C64" else element).read()
        finally:
            require_unchanged({tensor.path: self._stamps[tensor.path]})
        words = words.reshape(tensor.shape)
        return words.view(np.complex64) if element == "C64" else NUMPY.view(words, element)
