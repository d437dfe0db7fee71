"""Writes one safetensors file. A shard is plain data, so any worker can write it."""

import contextlib
import functools
import json
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8kit._backends.native.runtime import get_num_threads
from fp8kit._system import read_at, reserve
from fp8kit.checkpoint._checks.values import nonfinite_value
from fp8kit.checkpoint._files import FileTensor, RawArray
from fp8kit.checkpoint._files.durable import eager_writer, replacing, write_bytes
from fp8kit.checkpoint._files.safetensors import lay_out
from fp8kit.checkpoint._files.stamps import Stamp, require_unchanged
from fp8kit.checkpoint._files.tiles import Window
from fp8kit.checkpoint._writing.steps import BadValuesError, Job, Step

# Each holds one tile, so this bounds memory.
_MOST_THREADS = 4
# Among a shard's errors, this and a weight's name give the share of its adapter that survived.
SURVIVED = "\0survived "


class DiffersError(Exception):
    """A file that was to be compared is not what would be written."""


@dataclass(frozen=True)
class Shard:
    """A file of the result.

    Attributes:
        sources: The files that it is made from, as they were read.
        forced: Whether it is written even if a tensor that it copies holds NaN.
        prefix: What goes before its tensors' names in a summary: its part of a pipeline, if any.
    """

    name: str
    steps: tuple[Step, ...]
    metadata: dict[str, str]
    sources: dict[Path, Stamp | None]
    forced: bool
    prefix: str = ""

    @functools.cached_property
    def tensors(self) -> list[FileTensor]:
        return [result for step in self.steps for result in step.results]

    @functools.cached_property
    def layout(self) -> tuple[bytes, dict[str, int]]:
        return lay_out(self.tensors, self.metadata)

    @property
    def nbytes(self) -> int:
        return len(self.layout[0]) + sum(tensor.nbytes for tensor in self.tensors)

    @property
    def work(self) -> int:
        """The bytes that progress is counted in."""
        return sum(step.work for step in self.steps)


def write(
    shard: Shard, folder: Path, staging: Path, advance: Callable[[int], None] | None = None
) -> dict[str, float]:
    """Make a shard in `staging` and move it to `folder`. Returns its quantized weights' errors."""
    (folder / shard.name).parent.mkdir(exist_ok=True)
    with replacing(folder / shard.name, staging) as descriptor:
        reserve(descriptor, shard.nbytes)
        errors = _Sink(shard, eager_writer(descriptor)).fill(advance)
        require_unchanged(shard.sources, same_machine=advance is not None)
        write_bytes(receipt(shard, staging), json.dumps(errors).encode(), staging)
    return errors


def receipt(shard: Shard, staging: Path) -> Path:
    """The file that holds a finished shard's errors, and shows that this run made it."""
    return staging / f"{shard.name.replace('/', '.')}.json"


def compare(
    shard: Shard, folder: Path, staging: Path, advance: Callable[[int], None] | None = None
) -> dict[str, float]:
    """As `write`, but only reads the file, and raises `DiffersError` unless it is the same."""
    with (folder / shard.name).open("rb") as file:

        def require_equal(content: RawArray, position: int) -> None:
            stored = bytearray(content.nbytes)
            count = read_at(file.fileno(), memoryview(stored), position)
            if count != len(stored) or stored != content.tobytes():
                raise DiffersError

        return _Sink(shard, require_equal).fill(advance)


class _Sink:
    """Runs a shard's steps, and hands their bytes to `store` with their place in the file."""

    def __init__(self, shard: Shard, store: Callable[[RawArray, int], None]) -> None:
        self._unwritten = {tensor.name: tensor.nbytes for tensor in shard.tensors}
        self._lock = threading.Lock()
        self._shard, self._store = shard, store
        self._squares: dict[str, list[tuple[float, float]]] = {}
        self._survival: dict[str, list[tuple[float, float]]] = {}
        copies = (step for step in shard.steps if step.is_scanned and not shard.forced)
        self._scanned = {step.result.name for step in copies}

    def write(self, tensor: FileTensor, words: RawArray, start: int) -> None:
        assert start + words.nbytes <= tensor.nbytes, f"a write runs past the end of {tensor.name}"
        if tensor.name in self._scanned and (found := nonfinite_value(tensor, words)):
            raise BadValuesError(
                f"{self._shard.prefix}{tensor.name} holds {found}, which would spread to the "
                "outputs: repair the model, or pass `force=True` to write it all the same"
            )
        self._store(words, self._shard.layout[1][tensor.name] + start)
        with self._lock:
            self._unwritten[tensor.name] -= words.nbytes

    def write_window(self, tensor: FileTensor, window: Window, matrix: RawArray) -> None:
        for run, start in window.runs(np.ascontiguousarray(matrix)):
            self.write(tensor, run, start)

    def note_error(self, tensor: FileTensor, error: float, norm: float) -> None:
        self._squares.setdefault(tensor.name, []).append((error, norm))

    def note_survival(self, tensor: FileTensor, kept: float, whole: float) -> None:
        self._survival.setdefault(tensor.name, []).append((kept, whole))

    def fill(self, advance: Callable[[int], None] | None) -> dict[str, float]:
        self._store(np.frombuffer(self._shard.layout[0], np.uint8), 0)
        _run((job for step in self._shard.steps for job in step.jobs(self)), advance)
        for name, count in self._unwritten.items():
            if count > 0:
                raise RuntimeError(f"{count} bytes of {name} were never produced")
        errors = {}
        for name, squares in sorted(self._squares.items()):
            error, norm = map(math.fsum, zip(*squares, strict=True))
            errors[self._shard.prefix + name] = math.sqrt(error / norm) if norm else 0.0
        for name, sums in sorted(self._survival.items()):
            kept, whole = map(math.fsum, zip(*sums, strict=True))
            if whole:
                errors[SURVIVED + name] = kept / whole
        return errors


def _run(jobs: Iterator[Job], advance: Callable[[int], None] | None) -> None:
    """Share jobs among threads. Unlike an executor's `map`, this draws them only as needed."""
    lock = threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                done = job()
                if advance:
                    advance(done)
        except BaseException as failure:
            failures.append(failure)

    count = min(get_num_threads(), _MOST_THREADS)
    helpers = []
    with contextlib.suppress(RuntimeError):  # if no more threads can start, fewer do the work
        for _ in range(count - 1):
            (helper := threading.Thread(target=work)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
