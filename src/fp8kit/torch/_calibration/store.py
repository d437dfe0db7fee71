"""The layers that are calibrated so far. They wait on disk, for the writer or for a resumed run."""

import contextlib
import hashlib
import io
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fp8kit._backends.libraries.torch import words_of
from fp8kit._bridges.torch_pickles import allow_now_or_later
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit.checkpoint._files import folders
from fp8kit.checkpoint._files.durable import write_bytes
from fp8kit.checkpoint._writing.assignment import AssignedLayer
from fp8kit.checkpoint._writing.destination import require_no_work_in
from fp8kit.checkpoint._writing.plan import hidden_path
from fp8kit.checkpoint._writing.producer import Produced

_OVERHEAD = 8192  # the most bytes that a layer's file takes beyond its codes and scales


class Store:
    """A hidden folder at the result's place. `key` stands for all that its contents depend on."""

    def __init__(self, out: Path, key: str) -> None:
        self._out, self._root = out, hidden_path(out, folders.CALIBRATION)
        self._folder = self._root / key

    def growth(self, layers: Iterable[AssignedLayer]) -> int:
        """The bytes that it will take with all these layers, beyond those that it takes now."""
        # Codes are not packed here, and a scale has at most four bytes.
        whole = sum(x.weight.size + 4 * x.parts.scale.size + _OVERHEAD for x in layers)
        return max(0, whole - sum(path.stat().st_size for path in self._root.glob("*/*")))

    def require_no_other(self, overwrite: bool) -> None:
        """Raise if a calibration with another key has left work here that may not be lost."""
        for other in () if overwrite else self._others():
            require_no_work_in(other, self._out)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Clear away what other runs left. The folder outlasts the block only if it holds work."""
        for other in self._others():
            shutil.rmtree(other)
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._folder.rmdir()
                self._root.rmdir()

    def remove(self) -> None:
        """Delete all of it."""
        shutil.rmtree(self._root)

    def _others(self) -> set[Path]:
        return set(self._root.glob("*/")) - {self._folder}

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
