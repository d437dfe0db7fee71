"""The layers that are calibrated so far. They wait on disk, for the writer or for a resumed run."""

import contextlib
import copy
import hashlib
import io
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._version import __version__
from fp8kit.checkpoint._files import RawArray, folders, usual_names
from fp8kit.checkpoint._files.durable import write_bytes
from fp8kit.checkpoint._plan import LayerPlan, Plan, Produced
from fp8kit.checkpoint._planning.prepared import Prepared
from fp8kit.checkpoint._results import Summary
from fp8kit.checkpoint._writing.destination import OwnStore, require_no_work_in
from fp8kit.checkpoint._writing.evidence import Figure
from fp8kit.checkpoint._writing.lock import locked
from fp8kit.checkpoint._writing.output import hidden_path
from fp8kit.checkpoint._writing.run import Progress, executor

_OVERHEAD = 8192  # the most bytes that a layer's file takes beyond its codes and scales
# `np.load` parses headers with `ast`, which in Python 3.11 can fail if two threads use it at once.
_LOADING = threading.Lock()


class Store:
    """A hidden folder at a result's place, and the producer of the layers that are in it.

    It serves only a run with the same source, plan, `text` and other `settings`. It will hold up to
    the layers of all `plans`, and `extra` bytes.
    """

    def __init__(
        self,
        prepared: Prepared,
        text: Path | None,
        settings: object,
        plans: Iterable[Plan],
        extra: int,
    ) -> None:
        source = prepared.plan.source
        # The tokenizer's files, and the settings that sampling starts from.
        beside = sorted(source.folder.iterdir()) if source.folder else []
        small = {
            p.name: _digest(p) for p in beside if usual_names.is_setting(p.name) and p.is_file()
        }
        files = [(str(path.resolve()), stamp) for path, stamp in source.stamps.items()]
        layers, content = list(prepared.plan.layers), text and (text.suffix, _digest(text))
        forms = prepared.draft.form, prepared.request.forms
        facts = __version__, files, small, forms, layers, content, settings
        self._out, self._root = prepared.out, hidden_path(prepared.out, folders.CALIBRATION)
        self._folder = self._root / _hashed(repr(facts))[:16]
        self._most = extra + sum(_most_bytes(x) for plan in plans for x in plan.layers.values())
        self._prefix = ""
        self.name = f"calibrated {self._folder.name}"

    def part(self, label: str) -> "Store":
        """A store within this one, whose names are its own."""
        part = copy.copy(self)
        part._prefix = f"{_hashed(label)[:8]}-"
        return part

    def clear(self) -> None:
        """Delete what a part holds."""
        assert self._prefix, "`remove` deletes a whole store"
        for path in self._folder.glob(f"{self._prefix}*"):
            path.unlink()

    def rehearse(self, prepared: Prepared, overwrite: bool) -> Summary:
        """Write nothing, and raise if the result and this store lack room or destroy anything."""
        growth = max(0, self._most - sum(path.stat().st_size for path in self._root.glob("*/*")))
        summary = prepared.write(dry_run=True, overwrite=overwrite, own_store=OwnStore(growth))
        for other in () if overwrite else self._others():
            require_no_work_in(other, self._out)
        return summary

    @contextlib.contextmanager
    def opened(self, prepared: Prepared, overwrite: bool, scheduler: str | None) -> Iterator[None]:
        """Keep other runs out, and clear away what they left.

        The folder outlasts the block only if it holds work.
        """
        with executor(scheduler):  # which raises now if the writing could not reach its cluster
            pass
        with locked(self._out):
            self.rehearse(prepared, overwrite)
            for other in self._others():
                shutil.rmtree(other)
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self._folder.rmdir()
                    self._root.rmdir()

    def finish(
        self,
        prepared: Prepared,
        overwrite: bool,
        scheduler: str | None,
        progress: Progress,
        figure: Figure,
    ) -> Summary:
        """While the store is open, write the result. The store is removed once that is whole."""
        return prepared.write(
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
            own_store=OwnStore(),
            figure=figure,
        )

    def remove(self) -> None:
        """Delete all of it."""
        shutil.rmtree(self._root)

    def get(self, name: str) -> dict[str, Any] | None:
        """The arrays that were put under a name, or None."""
        if not (path := self._path(name)).exists():
            return None
        with _LOADING, np.load(path) as arrays:
            return dict(arrays)

    def put(self, name: str, /, **arrays: Any) -> None:
        np.savez(buffer := io.BytesIO(), **arrays)
        write_bytes(self._path(name), buffer.getvalue(), self._folder)

    def put_layer(self, layer: LayerPlan, made: Produced, note: str) -> None:
        """Store a whole layer, whose arrays are unsigned integers, with any note on it."""
        codes, scales, whole = made.weight.data, made.weight.scale, made.weight.tensor_scale
        arrays: dict[str, RawArray] = {} if whole is None else {"tensor_scale": whole}
        name = layer.weight.name
        self.put(name, codes=codes, scales=scales, squares=made.squares, note=note, **arrays)

    def note_on(self, layer: LayerPlan) -> str | None:
        """The note that a layer was stored with, or None if it is not stored yet."""
        if not (path := self._path(layer.weight.name)).exists():
            return None
        with _LOADING, np.load(path) as arrays:
            return str(arrays["note"])

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        yield lambda: self._read(layer)

    def _read(self, layer: LayerPlan) -> Produced:
        found = self.get(layer.weight.name)
        assert found, f"{layer.weight.name} has not been calibrated"
        parts = found["codes"], found["scales"], layer.scheme, found.get("tensor_scale")
        return Produced(ScaledArray._unchecked(*parts), squares=tuple(found["squares"].tolist()))

    def _others(self) -> set[Path]:
        return set(self._root.glob("*/")) - {self._folder}

    def _path(self, name: str) -> Path:
        return self._folder / (self._prefix + _hashed(name))


def _most_bytes(layer: LayerPlan) -> int:
    """Codes are not packed in the store, and a scale has at most four bytes."""
    scales = np.prod(geometry.scale_shape(layer.scheme, layer.weight.shape))
    return layer.weight.size + 4 * int(scales) + _OVERHEAD


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
