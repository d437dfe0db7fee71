"""Writes a result, on threads or on a Dask cluster."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeAlias

from fp8kit.checkpoint._checks.headers import as_warning
from fp8kit.checkpoint._files.stamps import SourceChangedError, Stamp, require_unchanged, stamp
from fp8kit.checkpoint._results import CheckpointError, Finding, Summary
from fp8kit.checkpoint._writing import shards
from fp8kit.checkpoint._writing.destination import Destination, OwnStore
from fp8kit.checkpoint._writing.lock import locked
from fp8kit.checkpoint._writing.output import Output
from fp8kit.checkpoint._writing.steps import BadValuesError

# Called with the bytes of the source that are done, and their total.
Progress: TypeAlias = Callable[[int, int], None]

# One shard is computed while the one before it is flushed.
_SHARDS_AT_ONCE = 2


def run(
    output: Output,
    findings: Iterable[Finding],
    *,
    dry_run: bool,
    overwrite: bool,
    scheduler: str | None,
    progress: Progress | None,
    own_store: OwnStore | None = None,
) -> Summary:
    """Write what is not written yet."""
    destination = Destination(output, overwrite, own_store)
    with contextlib.nullcontext() if dry_run or own_store else locked(output.out):
        return _write(output, findings, destination, dry_run, scheduler, progress)


def _write(
    output: Output,
    findings: Iterable[Finding],
    destination: Destination,
    dry_run: bool,
    scheduler: str | None,
    progress: Progress | None,
) -> Summary:
    copied = {path: stamp(path) for path in output.files.values() if isinstance(path, Path)}
    watched = copied | output.source.stamps
    require_unchanged(watched)
    errors: dict[str, float] = {}
    pending = list(output.shards)
    removed, bystanders = destination.to_remove(), destination.bystanders()
    if destination.looks_finished():
        # The same command may have been killed just before it could report success.
        if not dry_run:
            try:
                with executor(scheduler) as workers, _watching(watched):
                    errors = _map(workers, shards.compare, output, pending, destination, progress)
            except shards.DiffersError:
                raise destination.occupied() from None
            destination.remove_store()
            destination.sweep()
            pending = []
    elif dry_run:
        destination.require_free()
        destination.require_room()
    else:
        with executor(scheduler) as workers:
            destination.claim()
            earlier = {shard.name: destination.errors(shard) for shard in output.shards}
            pending = [shard for shard in output.shards if earlier[shard.name] is None]
            try:
                with _watching(watched):
                    errors = _map(workers, shards.write, output, pending, destination, progress)
            except (BadValuesError, SourceChangedError) as error:
                destination.discard()
                raise CheckpointError(str(error)) from None
            for found in earlier.values():
                errors |= found or {}
            destination.finish()
    return Summary(
        out=output.out,
        dialect=output.dialect,
        source_bytes=sum(path.stat().st_size for path in output.source.shards),
        output_bytes=sum(shard.nbytes for shard in output.shards),
        changed=output.changed,
        schemes=output.schemes,
        skipped=output.skipped,
        errors={name: errors[name] for name in output.changed if name in errors},
        survived={
            name.removeprefix(shards.SURVIVED): share
            for name, share in sorted(errors.items())
            if name.startswith(shards.SURVIVED)
        },
        warnings=(*map(as_warning, findings), *output.warnings, *bystanders),
        removed=removed,
        resumed=len(output.shards) - len(pending),
    )


@contextlib.contextmanager
def _watching(stamps: Mapping[Path, Stamp | None]) -> Iterator[None]:
    """Raise if a source changed during the block. Any other error is then only a symptom."""
    try:
        yield
    except Exception:
        require_unchanged(stamps)
        raise
    require_unchanged(stamps)


def executor(scheduler: str | None) -> contextlib.AbstractContextManager[Executor]:
    """Threads, or the workers of the Dask scheduler at an address."""
    if scheduler is None:
        return ThreadPoolExecutor(_SHARDS_AT_ONCE)
    from fp8kit.checkpoint._writing.cluster import connect  # asyncio is slow to import

    return connect(scheduler)


def _map(
    workers: Executor,
    job: Callable[..., dict[str, float]],
    output: Output,
    pending: list[shards.Shard],
    destination: Destination,
    progress: Progress | None,
) -> dict[str, float]:
    """Run a job on each shard. Threads report as they go, and a cluster's workers at the end."""
    total = sum(shard.work for shard in output.shards)
    done = total - sum(shard.work for shard in pending)
    lock, stopped = threading.Lock(), threading.Event()

    def advance(count: int) -> None:
        nonlocal done
        if stopped.is_set():
            raise CancelledError
        with lock:
            done += count
            if progress:
                progress(done, total)

    local = isinstance(workers, ThreadPoolExecutor)
    places = destination.shard_folder, destination.staging
    errors: dict[str, float] = {}
    advance(0)

    def submit(shard: shards.Shard) -> Future[dict[str, float]]:
        try:
            return workers.submit(job, shard, *places, advance if local else None)
        except RuntimeError as error:
            raise OSError(f"{error}: raise the limit on threads or on address space") from None

    try:
        futures = {submit(shard): shard for shard in pending}
        for future in as_completed(futures):
            errors |= future.result()
            if not local:
                advance(futures[future].work)
    except BaseException:
        stopped.set()
        if local:
            workers.shutdown(cancel_futures=True)
        else:
            workers.shutdown(wait=False)
        raise
    return errors
