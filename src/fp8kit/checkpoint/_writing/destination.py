"""The output folder: what may be written there, what can be resumed, and when it is finished."""

import contextlib
import errno
import filecmp
import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fp8kit._spec.messages import and_more
from fp8kit._system import is_held, is_link, sync_folder
from fp8kit._version import __version__
from fp8kit.checkpoint._files import folders, pipelines, usual_names
from fp8kit.checkpoint._files.durable import PARTIAL, copy_file, write_bytes
from fp8kit.checkpoint._files.stamps import identity
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing import shards
from fp8kit.checkpoint._writing.evidence import without_figure
from fp8kit.checkpoint._writing.old_model import old_files, old_files_of_pipeline
from fp8kit.checkpoint._writing.output import Output, hidden_path, is_one_file

_RECORD_VERSION = 2
_OVERWRITE = "choose another place, or pass `overwrite=True`"


class OwnStore(NamedTuple):
    """Says that a run is part of a calibration, which has the lock and owns the store.

    Attributes:
        growth: The bytes that the store will take, beyond those that it has.
    """

    growth: int = 0


def require_no_work_in(store: Path, out: Path) -> None:
    """Raise if a run would destroy what another calibration has stored."""
    if any(path.is_file() for path in store.rglob("*")):
        raise CheckpointError(
            f"{out} holds an unfinished calibration with other settings, text or source files: "
            f"repeat that one to resume it, {_OVERWRITE} to discard it"
        )


class Destination:
    """Until a run ends, `staging` holds its record, its partial files and its receipts.

    If the folder has an old model, all new files wait in `staging` too, so that a failure loses
    nothing. Once the old files are gone, their folder is renamed, and they move out of it.
    """

    def __init__(self, output: Output, overwrite: bool, own_store: OwnStore | None = None) -> None:
        self._output, self._overwrite, out = output, overwrite, output.out
        self._alone, self._own_store = is_one_file(out), own_store
        self.folder = out.parent if self._alone else out
        self.staging = hidden_path(out, folders.UNFINISHED)
        self._store = hidden_path(out, folders.CALIBRATION)
        self._spent = self.staging.with_name(f"{self.staging.name}-spent")
        self._record = self.staging / "run.json"
        self._waiting, self._moving = self.staging / "waiting", self.staging / "moving"
        self._names = [*(shard.name for shard in output.shards), *output.files]
        if out.exists() and out.is_dir() == self._alone:
            found, wanted = ("folder", "file") if self._alone else ("file", "folder")
            raise CheckpointError(f"{out} is a {found}, and the result is a {wanted}")
        if blocking := [path for path in self._replaced() if path.is_dir() and not is_link(path)]:
            raise CheckpointError(f"{blocking[0]} is a folder, where the result has a file")
        parents = {self.folder / each for name in self._names for each in Path(name).parents}
        if blocking := sorted(filter(Path.is_file, parents)):
            raise CheckpointError(f"{blocking[0]} is a file, where the result has a folder")
        self._require_apart()
        if not (self._alone or output.source.parts):
            self._require_no_pipeline()

    def _require_no_pipeline(self) -> None:
        """Raise if one model would hide a pipeline, or replace another part of its own one."""
        if any((self.folder / part).is_dir() for part in pipelines.parts_in(self.folder)):
            raise CheckpointError(
                f"{self.folder} holds a pipeline, and the result is one model: choose another place"
            )
        above = self._output.source.path.parent
        if identity(self.folder) in {identity(above / part) for part in pipelines.parts_in(above)}:
            raise CheckpointError(f"{self.folder} would change the source: choose another place")

    def _require_apart(self) -> None:
        source = self._output.source
        inputs = [*source.shards, *source.stamps]
        inputs += [*(p for p in self._output.files.values() if isinstance(p, Path))]
        inputs += [source.index] if source.index else []
        if source.folder:
            inputs += [source.folder / source.config_name, source.folder / folders.MODELOPT_CONFIG]

        def entry(path: Path) -> object:  # a hard link in another folder is another entry
            return identity(path.parent), identity(path, follow=False)

        parts = {identity(source.path / part) for part in source.parts}
        taken = {*map(entry, map(Path.resolve, inputs)), *map(entry, inputs)}
        if (
            taken & {*map(entry, self._replaced())}
            or identity(source.path) == identity(self.folder)
            or parts & {*map(identity, (self.folder, *self.folder.resolve().parents))}
        ):
            raise CheckpointError(
                f"{self._output.out} would change the source: choose another place"
            )

    def _replaced(self) -> list[Path]:
        """The files here that bear our names or would be loaded with ours."""
        if self._alone:
            return [path for path in [self._output.out] if path.is_symlink() or path.exists()]
        if parts := self._output.source.parts:
            return old_files_of_pipeline(self.folder, self._names, parts)
        return old_files(self.folder, self._names, self._output.source.is_in_memory)

    @property
    def shard_folder(self) -> Path:
        """Where finished shards go for now."""
        return self._waiting if self._waiting.exists() else self.folder

    def to_remove(self) -> tuple[str, ...]:
        """The names of the old files that the run removes or replaces."""
        clears = self._overwrite and (self._waiting.exists() or not self._resuming())
        return tuple(self._names_of(self._replaced() if clears else ()))

    def bystanders(self) -> list[Finding]:
        """Warnings of files that stay: other weights, and any that the result itself leaves out."""
        left_out = (each.tensor for each in self._output.warnings if each.code == "left-out")
        copies = [name for name in left_out if not self._alone and (self.folder / name).exists()]
        named = {"other-weights": self._kept("[!.]*.safetensors"), "left-over": copies}
        cause = "it was already in the folder and is kept, although it is no part of the result"
        return [
            Finding(code, name, cause, "Move it elsewhere before you upload", "warning")
            for code, names in named.items()
            for name in names
        ]

    def _kept(self, pattern: str) -> list[str]:
        places = () if self._alone else ("", *self._output.source.parts)
        found = {path for place in places for path in (self.folder / place).glob(pattern)}
        replaced = set(self._replaced())  # which has a link in place of the files behind it
        kept = (path for path in found if replaced.isdisjoint((path, path.parent)))
        return self._names_of(kept)

    def _names_of(self, paths: Iterable[Path]) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _require_no_intruders(self) -> None:
        """Raise if a loader would take a file that stays for a part of the new model."""
        if self._output.config is None:
            return
        # Without an index, vLLM and SGLang read every safetensors file in the folder.
        reads_all = folders.WEIGHTS in self._names and folders.INDEX not in self._names
        found = self._kept("[!.]*.safetensors") if reads_all else []
        found += self._kept(usual_names.ADAPTER) + self._kept(folders.MODELOPT_CONFIG)
        if found:
            raise CheckpointError(
                f"{self.folder} holds {and_more(found, 8)}, which loaders would read with the "
                "result, and which is no part of an old model: move that, or choose another place"
            )

    def looks_finished(self) -> bool:
        """Whether all is here that would be written. The shards' data is yet to be compared."""
        if self._overwrite or self.staging.exists():
            return False
        if self._store.exists() and self._own_store is None:
            return False
        if self._own_store and not any(self._store.glob("*/*")):  # it would take hours to compare
            return False
        if {*self._replaced()} != {self.folder / name for name in self._names}:
            return False
        sizes = ((self.folder / s.name).stat().st_size == s.nbytes for s in self._output.shards)
        return all(sizes) and all(map(self._holds, self._output.files))

    def occupied(self) -> CheckpointError:
        """The refusal to write over something else."""
        what = "exists and holds something else" if self._alone else "already holds other files"
        return CheckpointError(f"{self._output.out} {what}: {_OVERWRITE}")

    def require_free(self) -> None:
        """Raise unless the run may start or resume here."""
        if not self._overwrite:
            if self._own_store is None:
                require_no_work_in(self._store, self._output.out)
            self._require_nothing_to_replace()
        self._require_no_intruders()

    def _require_nothing_to_replace(self) -> None:
        record = folders.read_object(self._record)
        if record is None or (self._alone and record != self._describe()):
            others = (path for path in self.folder.glob("[!.]*") if path.name != "lost+found")
            if self._replaced() or (not self._alone and any(others)):
                raise self.occupied()
        elif record != self._describe() and self._replaced():
            settings = record.get("settings")
            other = f"from another source or version of fp8kit: {_OVERWRITE}"
            if record.get("version") == _RECORD_VERSION and settings != self._output.settings:
                other = f"with other settings ({json.dumps(settings)}): repeat them, {_OVERWRITE}"
            raise CheckpointError(f"{self.folder} holds an unfinished run {other}")
        elif self._waiting.exists():
            raise self.occupied()
        else:
            ours = {s.name for s in self._output.shards if shards.receipt(s, self.staging).exists()}
            ours |= set(filter(self._holds, self._output.files))
            if {*self._replaced()} - {self.folder / name for name in ours}:
                raise self.occupied()

    def claim(self) -> None:
        """Clear away whatever cannot be resumed. The caller has the lock."""
        self.require_free()
        self.require_room()
        self._require_removable()
        self.staging.mkdir(parents=True, exist_ok=True)
        for partial in self.staging.glob(f".*{PARTIAL}"):
            partial.unlink()
        if not self._resuming():
            self._start()
        self._move_in(shard.name for shard in self._output.shards)

    def _resuming(self) -> bool:
        return self._record.exists() and self._record.read_bytes() == self._record_text()

    def _start(self) -> None:
        for path in self.staging.glob("*.json"):
            path.unlink()
        for folder in (self._waiting, self._moving):
            shutil.rmtree(folder, ignore_errors=True)
        # A lone file is replaced in one step, so it need not wait.
        if not self._alone and self._replaced():
            self._waiting.mkdir()
        write_bytes(self._record, self._record_text(), self.staging)
        sync_folder(self.staging)
        sync_folder(self.folder)

    def _require_removable(self) -> None:
        if held := next(filter(is_held, self._replaced()), None):
            raise CheckpointError(
                f"{held} cannot be replaced: close the program that has it open, or make it "
                "writable, and run again"
            )

    def _remove_old_model(self) -> None:
        self._require_removable()
        for path in self._replaced():
            path.unlink()
            with contextlib.suppress(OSError):  # unless that was its folder's last file
                path.parent.rmdir()
        sync_folder(self.folder)
        self._waiting.rename(self._moving)
        sync_folder(self.staging)

    def _move_in(self, names: Iterable[str]) -> None:
        for name in names:
            if (self._moving / name).exists():
                (self._moving / name).replace(self._place(self.folder, name))

    def _place(self, folder: Path, name: str) -> Path:
        """Where a file is about to go. All others must be on disk before the config is."""
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name == self._output.source.config_name:
            for part in ("", *self._output.source.parts):
                if (folder / part).is_dir():
                    sync_folder(folder / part)
        return folder / name

    def require_room(self) -> None:
        """Raise unless the result fits beside an old model and a calibration's store."""
        growth = self._own_store.growth if self._own_store else 0
        needed, free = self._needed() + growth, self._free()
        if needed > free:
            message = f"No space left on device: {needed} more bytes are needed and {free} are free"
            message += f". That counts {growth} for the calibrated layers" * bool(growth)
            message += ". The old model stays until the new one is whole" * bool(self.to_remove())
            raise OSError(errno.ENOSPC, message, str(self._output.out))

    def _needed(self) -> int:
        resuming, output = self._resuming(), self._output
        pending = (s for s in output.shards if not self._is_written(s) or not resuming)
        return sum(shard.nbytes for shard in pending) + output.small_bytes

    def _is_written(self, shard: shards.Shard) -> bool:
        return self.errors(shard) is not None or (self._moving / shard.name).exists()

    def _free(self) -> int:
        return shutil.disk_usage(
            next(filter(Path.exists, (self.folder, *self.folder.parents)))
        ).free

    def errors(self, shard: shards.Shard) -> dict[str, float] | None:
        """What writing a shard returned, if an earlier run finished it."""
        path = self.shard_folder / shard.name
        if self._alone or not path.is_file() or path.stat().st_size != shard.nbytes:
            return None
        return folders.read_object(shards.receipt(shard, self.staging))

    def finish(self) -> None:
        """Write the small files, and only then remove an old model. `config.json` comes last."""
        folder = self.shard_folder
        for name, content in self._output.files.items():
            if isinstance(content, Path):
                copy_file(self._place(folder, name), content, self.staging)
            else:
                write_bytes(self._place(folder, name), content, self.staging)
        if folder == self._waiting:
            for inner in {(folder / name).parent for name in self._names}:
                sync_folder(inner)
            self._remove_old_model()
            self._move_in(self._names)
        sync_folder(self.folder)
        self.remove_store()
        self._remove_staging()

    def remove_store(self) -> None:
        """Remove what a calibration left, which a finished result has no use for."""
        if self._store.exists():
            shutil.rmtree(self._store)

    def discard(self) -> None:
        """Remove what this run has written."""
        for shard in self._output.shards:
            if self.errors(shard) is not None:
                (self.shard_folder / shard.name).unlink()
        for part in self._output.source.parts:
            with contextlib.suppress(OSError):  # unless it is empty
                (self.shard_folder / part).rmdir()
        self._remove_staging()

    def _remove_staging(self) -> None:
        # Renamed first, so that a kill leaves all of it or none.
        self.sweep()
        self.staging.rename(self._spent)
        self.sweep()

    def sweep(self) -> None:
        """Remove what a finished run had no more use for."""
        shutil.rmtree(self._spent, ignore_errors=True)

    def _holds(self, name: str) -> bool:
        path, content = self.folder / name, self._output.files[name]
        if isinstance(content, Path):
            return path.is_file() and filecmp.cmp(path, content, shallow=False)
        if self._own_store and name == usual_names.CARD:
            # A calibration checks its place before it has measured the figure for its card.
            return path.is_file() and without_figure(path.read_bytes()) == without_figure(content)
        return path.is_file() and path.read_bytes() == content

    def _record_text(self) -> bytes:
        return json.dumps(self._describe()).encode()

    def _describe(self) -> dict[str, object]:
        output, digest = self._output, hashlib.sha256()
        for path in output.source.shards:
            status = path.stat()
            digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
        for shard in output.shards:
            digest.update(shard.name.encode() + shard.layout[0])
        digest.update(json.dumps(output.source.config).encode())
        return {
            "version": _RECORD_VERSION,
            "fp8kit": __version__,
            "settings": output.settings,
            "source": digest.hexdigest(),
        }
