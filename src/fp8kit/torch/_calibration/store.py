"""The layers that are calibrated so far. They wait on disk, for the writer or for a resumed run."""

import contextlib
import hashlib
import io
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fp8kit._backends.libraries.torch import words_of
from fp8kit._bridges.torch_pickles import allow_now_or_later
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit.checkpoint._files.durable import write_bytes
from fp8kit.checkpoint._writing.assignment import AssignedLayer
from fp8kit.checkpoint._writing.plan import is_one_file
from fp8kit.checkpoint._writing.producer import Produced

_FOLDER = ".fp8kit-calibration"


class Store:
    """A hidden folder at the result's place. `key` stands for all that its contents depend on."""

    def __init__(self, out: Path, key: str) -> None:
        self._root = out.with_name(f".{out.name}{_FOLDER}") if is_one_file(out) else out / _FOLDER
        self._folder = self._root / key

    def open(self) -> None:
        """Make the folder, and clear away what other runs left."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in set(self._root.iterdir()) - {self._folder}:
            shutil.rmtree(other)

    def remove(self) -> None:
        """Delete all of it, and the result's folder if that is then empty."""
        shutil.rmtree(self._root)
        with contextlib.suppress(OSError):
            if self._root.name == _FOLDER:
                self._root.parent.rmdir()

    def get(self, name: str) -> Any:
        """What was put under a name, or None."""
        path = self._path(name)
        if not path.exists():
            return None
        allow_now_or_later()  # again, since other code may have cleared torch's list
        return torch.load(path, weights_only=True)

    def put(self, name: str, content: Any) -> None:
        torch.save(content, buffer := io.BytesIO())
        write_bytes(self._path(name), buffer.getvalue(), self._folder)

    def _path(self, name: str) -> Path:
        return self._folder / hashlib.sha256(name.encode()).hexdigest()


@dataclass(frozen=True)
class Calibrated:
    """The producer that hands the stored layers to the writer, with their inputs' scales."""

    name: str
    store: Store
    input_scales: Mapping[str, float] = field(default_factory=dict)

    def produce(self, layer: AssignedLayer) -> Iterator[Callable[[], Produced]]:
        yield lambda: self._read(layer)

    def _read(self, layer: AssignedLayer) -> Produced:
        found = self.store.get(name := layer.weight.module)
        scaled = found["weight"]
        whole = None if scaled.tensor_scale is None else scaled.tensor_scale.numpy()
        weight = ScaledArray._unchecked(_raw(scaled.data), _raw(scaled.scale), layer.scheme, whole)
        extra = {"input": self.input_scales[name]} if self.input_scales else {}
        return Produced(weight, extra_scales=extra, squares=found["squares"])


def _raw(tensor: torch.Tensor) -> Any:
    return words_of(tensor).numpy().view(f"u{tensor.element_size()}")
