"""The output folder: what may be written there, what can be resumed, and when it is finished."""

import contextlib
import errno
import fcntl
import filecmp
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from fp8kit._version import __version__
from fp8kit.checkpoint._files import folders
from fp8kit.checkpoint._files.durable import PARTIAL, copy_file, sync_folder, write_bytes
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing import shards
from fp8kit.checkpoint._writing.old_model import old_files
from fp8kit.checkpoint._writing.plan import Plan, is_one_file

_RECORD_VERSION = 2
_OVERWRITE = "choose another place, or pass `overwrite=True`"


class Destination:
    """Until a run ends, `staging` holds its record, its partial files and its receipts.

    If the folder has an old model, new shards wait in `staging` too, so that a failure loses
    nothing. Once the old files are gone, their folder is renamed, and they move out of it.
    """

    def __init__(self, plan: Plan, overwrite: bool) -> None:
        self._plan, self._overwrite, out = plan, overwrite, plan.out
        self._alone = is_one_file(out)
        self.folder = out.parent if self._alone else out
        self.staging = self.folder / (f".{out.name}" * self._alone + folders.UNFINISHED)
        self._spent = self.staging.with_name(f"{self.staging.name}-spent")
        self._record = self.staging / "run.json"
        self._waiting, self._moving = self.staging / "waiting", self.staging / "moving"
        self._names = [*(shard.name for shard in plan.shards), *plan.files]
        if out.exists() and out.is_dir() == self._alone:
            found, wanted = ("folder", "file") if self._alone else ("file", "folder")
            raise CheckpointError(f"{out} is a {found}, and the result is a {wanted}")
        if blocking := [
            path for path in self._replaced() if path.is_dir() and not path.is_symlink()
        ]:
            raise CheckpointError(f"{blocking[0]} is a folder, where the result has a file")
        self._require_apart()

    def _require_apart(self) -> None:
        source = self._plan.source
        inputs = [*source.shards, *(p for p in self._plan.files.values() if isinstance(p, Path))]
        inputs += [source.index] if source.index else []
        if source.folder:
            inputs += [source.folder / source.config_name, source.folder / folders.MODELOPT_CONFIG]

        def entry(path: Path) -> Path:
            return path.parent.resolve() / path.name

        taken = {*map(Path.resolve, inputs), *map(entry, inputs)}
        if (
            taken & {*map(entry, self._replaced())}
            or source.path.resolve() == self.folder.resolve()
        ):
            raise CheckpointError(f"{self._plan.out} would change the source: choose another place")

    def _replaced(self) -> list[Path]:
        """The files here that bear our names or would be loaded with ours."""
        if self._alone:
            return [path for path in [self._plan.out] if path.is_symlink() or path.exists()]
        return old_files(self.folder, self._names)

    @property
    def shard_folder(self) -> Path:
        """Where finished shards go for now."""
        return self._waiting if self._waiting.exists() else self.folder

    def to_remove(self) -> tuple[str, ...]:
        """The names of the old files that the run removes or replaces."""
        clears = self._overwrite and (self._waiting.exists() or not self._resuming())
        return tuple(sorted(str(p.relative_to(self.folder)) for p in self._replaced() if clears))

    def bystanders(self) -> list[Finding]:
        """Warnings of other people's safetensors files, which stay."""
        found = set() if self._alone else set(self.folder.glob("[!.]*.safetensors"))
        cause = "it was in the folder and is kept, though some loaders read every safetensors file"
        return [
            Finding("other-weights", path.name, cause, "Move it elsewhere", "warning")
            for path in sorted(found.difference(self._replaced()))
        ]

    def looks_finished(self) -> bool:
        """Whether all is here that would be written. The shards' data is yet to be compared."""
        if self._overwrite or self.staging.exists():
            return False
        if {*self._replaced()} != {self.folder / name for name in self._names}:
            return False
        sizes = ((self.folder / s.name).stat().st_size == s.nbytes for s in self._plan.shards)
        return all(sizes) and all(map(self._holds, self._plan.files))

    def occupied(self) -> CheckpointError:
        """The refusal to write over something else."""
        what = "exists and holds something else" if self._alone else "already holds other files"
        return CheckpointError(f"{self._plan.out} {what}: {_OVERWRITE}")

    def require_free(self) -> None:
        """Raise unless the run may start or resume here."""
        if self._overwrite:
            return
        record = folders.read_object(self._record)
        if record is None or (self._alone and record != self._describe()):
            others = (path for path in self.folder.glob("[!.]*") if path.name != "lost+found")
            if self._replaced() or (not self._alone and any(others)):
                raise self.occupied()
        elif record != self._describe() and self._replaced():
            settings = record.get("settings")
            other = f"from another source or version of fp8kit: {_OVERWRITE}"
            if record.get("version") == _RECORD_VERSION and settings != self._plan.settings:
                other = f"with other settings ({json.dumps(settings)}): repeat them, {_OVERWRITE}"
            raise CheckpointError(f"{self.folder} holds an unfinished run {other}")
        elif self._waiting.exists():
            raise self.occupied()
        else:
            ours = {s.name for s in self._plan.shards if shards.receipt(s, self.staging).exists()}
            ours |= set(filter(self._holds, self._plan.files))
            if {*self._replaced()} - {self.folder / name for name in ours}:
                raise self.occupied()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, and clear away whatever cannot be resumed."""
        self.require_free()
        self.require_room()
        self.staging.mkdir(parents=True, exist_ok=True)
        with (self.staging / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"another run is writing {self._plan.out}") from None
            for partial in self.staging.glob(f".*{PARTIAL}"):
                partial.unlink()
            if not self._resuming():
                self._start()
            if self._waiting.exists() and self._needed() > self._free():
                self._remove_old_model()  # the disk cannot hold both
            self._move_in()
            yield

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

    def _remove_old_model(self) -> None:
        for path in self._replaced():
            path.unlink()
        sync_folder(self.folder)
        self._waiting.rename(self._moving)
        sync_folder(self.staging)

    def _move_in(self) -> None:
        for path in self._moving.glob("*"):
            path.replace(self.folder / path.name)

    def require_room(self) -> None:
        """Raise unless the result fits, at least once an old model is gone."""
        needed, free = self._needed(), self._free()
        old = [] if self._alone else [(self.folder / name).lstat() for name in self.to_remove()]
        if needed > free + sum(status.st_size for status in old if status.st_nlink == 1):
            message = f"No space left on device: {needed} more bytes are needed and {free} are free"
            raise OSError(errno.ENOSPC, message, str(self._plan.out))

    def _needed(self) -> int:
        resuming, plan = self._resuming(), self._plan
        pending = (s for s in plan.shards if not self._is_written(s) or not resuming)
        small = (len(f) if isinstance(f, bytes) else f.stat().st_size for f in plan.files.values())
        return sum(shard.nbytes for shard in pending) + sum(small)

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
        """Write the small files. Loaders need `config.json`, so that comes last."""
        if self._waiting.exists():
            self._remove_old_model()
            self._move_in()
        for name, content in self._plan.files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name == self._plan.source.config_name:
                sync_folder(self.folder)
            if isinstance(content, Path):
                copy_file(self.folder / name, content, self.staging)
            else:
                write_bytes(self.folder / name, content, self.staging)
        sync_folder(self.folder)
        self._remove_staging()

    def discard(self) -> None:
        """Remove what this run has written."""
        for shard in self._plan.shards:
            if self.errors(shard) is not None:
                (self.shard_folder / shard.name).unlink()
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
        path, content = self.folder / name, self._plan.files[name]
        if isinstance(content, Path):
            return path.is_file() and filecmp.cmp(path, content, shallow=False)
        return path.is_file() and path.read_bytes() == content

    def _record_text(self) -> bytes:
        return json.dumps(self._describe()).encode()

    def _describe(self) -> dict[str, object]:
        plan, digest = self._plan, hashlib.sha256()
        for path in plan.source.shards:
            status = path.stat()
            digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
        for shard in plan.shards:
            digest.update(shard.name.encode() + shard.layout[0])
        digest.update(json.dumps(plan.source.config).encode())
        return {
            "version": _RECORD_VERSION,
            "fp8kit": __version__,
            "settings": plan.settings,
            "source": digest.hexdigest(),
        }
