"""The safetensors container: headers in and out, and tensor data by offset."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import safetensors

from fp8kit._backends.libraries.numpy import RAW_WORDS
from fp8kit._spec.elements import INTEGERS, Element, size_of
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape
from fp8kit._spec.spellings import SPELLINGS
from fp8kit._system import open_to_read, read_at
from fp8kit.checkpoint._results import CheckpointError

# Elements of any type, as unsigned integers of their size.
RawArray: TypeAlias = npt.NDArray[Any]

LARGEST_HEADER = 100_000_000  # safetensors' own limit
_DATA_IS_ABSENT = "not fully covered"  # its last check, so the header has passed all others
# Types that safetensors 0.6 does not know, and older ones of the same size.
_NEWER_TAGS = {b'"F8_E4M3FNUZ"': b'"U8"', b'"F8_E5M2FNUZ"': b'"U8"', b'"C64"': b'"F64"'}

# Formats below 8 bits are left out because safetensors packs them, and we hold one to a byte.
ELEMENTS: dict[str, Element] = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    **{f"{name[0].upper()}{8 * size}": name for name, size in INTEGERS.items()},
    **{tag: Format.of(tag) for tag in SPELLINGS["safetensors"].values() if tag.startswith("F8")},
}
TAGS = {element: tag for tag, element in ELEMENTS.items()}


class View(Protocol):
    """A matrix of bytes that is stored in some other layout."""

    @property
    def width(self) -> int: ...

    def rows(self, first: int, count: int) -> RawArray: ...


class FileTensor(NamedTuple):
    """A tensor in a file, or one that is planned.

    Attributes:
        element: safetensors' own tag for a type that can only be copied, such as "C64".
        content: The bytes of a small planned tensor.
        rows: If it is a matrix of rows picked from the stored tensor, their numbers.
        transpose_of: If it is the transpose of some columns of a stored matrix, that one's width.
        view: If it is stored in another layout, what reads it. `offset` then counts in the view.
        memory: If it is in no file, what gives its bytes from one position up to another.
    """

    name: str
    element: Element
    shape: Shape
    nbytes: int
    path: Path = Path()
    offset: int = 0
    content: bytes | None = None
    rows: tuple[int, ...] | None = None
    transpose_of: int | None = None
    view: View | None = None
    memory: Callable[[int, int], RawArray] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def matrix(self, number: int) -> FileTensor:
        """One matrix of a stack."""
        nbytes = self.nbytes // self.shape[0]
        return self._replace(
            shape=self.shape[1:], nbytes=nbytes, offset=self.offset + number * nbytes
        )

    def transposed(self, first: int, count: int) -> FileTensor:
        """The transpose of a run of a matrix's columns."""
        (height, width), size = self.shape, size_of(self.element)
        return self._replace(
            shape=(count, height),
            nbytes=count * height * size,
            offset=self.offset + first * size,
            transpose_of=width,
        )

    def with_rows(self, rows: tuple[int, ...]) -> FileTensor:
        """A matrix of some of its rows, which may repeat. All axes but the last count as rows."""
        shape = len(rows), self.shape[-1]
        return self._replace(
            shape=shape, nbytes=math.prod(shape) * size_of(self.element), rows=rows
        )

    def read(self, start: int = 0, count: int | None = None) -> RawArray:
        """A run of elements, in C order."""
        words = np.empty(self.size if count is None else count, RAW_WORDS.dtype(self.element))
        self.read_into(words, start * words.itemsize)
        return words

    def read_into(self, words: RawArray, start: int) -> None:
        """Fill a contiguous array, from the tensor's byte `start` on."""
        rest = words.reshape(-1).view(np.uint8)
        if self.content is not None:
            rest[:] = np.frombuffer(self.content, np.uint8, rest.size, start)
            return
        if self.rows is not None:
            width = self.nbytes // len(self.rows)
            picked = np.array(self.rows[start // width : -(-(start + rest.size) // width)])
            span = np.empty((np.ptp(picked) + 1, width), np.uint8)
            self._replace(rows=None).read_into(span, int(picked.min()) * width)
            rest[:] = span[picked - picked.min()].reshape(-1)[start % width :][: rest.size]
            return
        if self.view is not None and rest.size:
            first, skipped = divmod(self.offset + start, self.view.width)
            rows = self.view.rows(first, -(-(skipped + rest.size) // self.view.width))
            rest[:] = rows.reshape(-1)[skipped:][: rest.size]
            return
        if self.transpose_of is None:
            self._read_runs([(rest, self.offset + start)])
            return
        size, width = size_of(self.element), self.nbytes // self.shape[0]
        first, stop = start // width, -(-(start + rest.size) // width)
        columns = np.empty((self.shape[1], stop - first), RAW_WORDS.dtype(self.element))
        places = itertools.count(self.offset + first * size, self.transpose_of * size)
        self._read_runs(zip(columns.view(np.uint8), places, strict=False))
        rest[:] = columns.T.ravel().view(np.uint8)[start % width :][: rest.size]

    def _read_runs(self, runs: Iterable[tuple[RawArray, int]]) -> None:
        """Fill each array of bytes from its position in the file."""
        if self.memory:
            for rest, position in runs:
                rest[:] = self.memory(position, position + rest.size)
            return
        descriptor = open_to_read(self.path)
        try:
            for rest, position in runs:
                while rest.size:
                    if not (count := read_at(descriptor, rest.data, position)):
                        raise CheckpointError(
                            f"{self.path} was cut short while {self.name} was read"
                        )
                    rest, position = rest[count:], position + count
        finally:
            os.close(descriptor)


def planned(name: str, element: Element, shape: Shape, content: bytes | None = None) -> FileTensor:
    """A tensor that is yet to be written."""
    return FileTensor(name, element, shape, math.prod(shape) * size_of(element), content=content)


def read_header(path: Path) -> tuple[list[FileTensor], dict[str, str]]:
    """A file's tensors, in the order of their data, and its metadata."""
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        text = file.read(length if length <= LARGEST_HEADER else 0)
    # The library validates the header alone, because `safe_open` would map the whole file.
    checked = text
    for tag, stand_in in _NEWER_TAGS.items():
        checked = checked.replace(tag, stand_in.ljust(len(tag)))
    try:
        safetensors.deserialize(length.to_bytes(8, "little") + checked)
    except safetensors.SafetensorError as error:
        if _DATA_IS_ABSENT not in str(error):
            raise CheckpointError(f"{path} {_diagnose(path, length, str(error))}") from None
    header = json.loads(text)
    metadata = header.pop("__metadata__", None) or {}
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        element = ELEMENTS.get(entry["dtype"], entry["dtype"])
        shape = tuple(entry["shape"])
        tensors.append(FileTensor(name, element, shape, stop - start, path, 8 + length + start))
    if 8 + length + sum(tensor.nbytes for tensor in tensors) != size:
        raise CheckpointError(f"{path} {_diagnose(path, length, _DATA_IS_ABSENT)}")
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.name)), metadata


def _diagnose(path: Path, length: int, error: str) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(24)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights: run `git lfs pull`"
    if size >= 8 and length > LARGEST_HEADER:
        return (
            f"is not a safetensors file: its header claims {length} bytes, "
            f"and the limit is {LARGEST_HEADER}"
        )
    if size < 8 + length or error == _DATA_IS_ABSENT:
        return (
            f"is cut short or damaged: its {size} bytes are not what its header describes. "
            "Download or copy it again"
        )
    return f"is not a valid safetensors file: {error}"


def lay_out(
    tensors: Iterable[FileTensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each tensor starts. Wider types come first, so all are aligned."""
    entries: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    starts, end = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: -(tensor.nbytes // max(tensor.size, 1))):
        starts[tensor.name], end = end, end + tensor.nbytes
        element = tensor.element
        entries[tensor.name] = {
            "dtype": TAGS.get(element, "U8" if isinstance(element, Format) else element),
            "shape": tensor.shape,
            "data_offsets": (starts[tensor.name], end),
        }
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise CheckpointError(f"one file's header cannot be over {LARGEST_HEADER} bytes")
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
