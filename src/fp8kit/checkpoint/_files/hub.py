"""Models on the Hugging Face Hub, through its cache."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from fp8kit.checkpoint._files import companions, folders, machine_paths, pipelines, usual_names
from fp8kit.checkpoint._results import CheckpointError

_DOWNLOADS_AT_ONCE = 8


def could_name_a_model(text: str) -> bool:
    """Whether a path that does not exist is worth asking the Hub about."""
    return machine_paths.is_hub_name(text) and not text.endswith(folders.ANY_WEIGHTS)


def download(
    name: str,
    revision: str | None,
    inner: PurePosixPath,
    file: str | None,
    copy: Collection[str],
    whole: bool = False,
) -> tuple[Path, list[str]]:
    """Fetch one copy of the weights in a repository's folder `inner`, with their companions.

    Returns that folder in the cache, and the names of all that it has on the Hub. If the Hub cannot
    be reached, what is in the cache is used, and no names are known. With `whole`, the folder may
    be a pipeline.
    """
    import huggingface_hub as hub

    def within(paths: Iterable[str]) -> list[str]:
        found = map(PurePosixPath, paths)
        return [str(path.relative_to(inner)) for path in found if inner in path.parents]

    def fetch(names: list[str], commit: str | None) -> Path:
        """The snapshot that holds these files. Some mirrors cannot serve `snapshot_download`."""

        def one(path: PurePosixPath) -> Path:
            fetched = Path(hub.hf_hub_download(name, str(path), revision=commit))
            return fetched.parents[len(path.parts) - 1]

        with _explained(name), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            (snapshot,) = set(pool.map(one, (inner / each for each in names)))
        return snapshot

    try:
        with _explained(name):
            names = within(hub.list_repo_files(name, revision=revision))
    except FileNotFoundError:
        # Asking for no file finds the snapshot, however little of it was fetched.
        with contextlib.suppress(OSError, ValueError):
            cached = hub.snapshot_download(
                name, revision=revision, allow_patterns=[], local_files_only=True
            )
            return Path(cached, inner), []
        raise

    if not names or (file is not None and file not in names):
        raise FileNotFoundError(f"{name} has no {inner / (file or '')} on the Hub")
    configs = [name for name in names if name in (folders.CONFIG, folders.MISTRAL_CONFIG)]
    if file is not None and not (folders.is_configured(file) and configs):
        return fetch([file], revision) / inner, names
    others = usual_names.MODULES, usual_names.ADAPTER
    guides = configs + [n for n in names if n in others or folders.is_index(n)]
    if is_pipeline := whole and pipelines.is_pipeline(names):
        guides = [folders.PIPELINE_INDEX]
    # The first file pins the commit. Without a guide to read, the names alone settle the weights.
    first = guides or folders.find_weights(Path(name, inner), names).files
    snapshot = fetch(first[:1], revision)
    fetch(first, snapshot.name)
    folder = snapshot / inner
    parts = pipelines.parts_in(folder) if is_pipeline else {}
    models = pipelines.models_among(parts, names)
    weights = [] if is_pipeline else [file] if file else folders.find_weights(folder, names).files
    for part, own in models.items():
        if guides := [f"{part}/{n}" for n in own if n == folders.CONFIG or folders.is_index(n)]:
            fetch(guides, snapshot.name)
        weights += [f"{part}/{n}" for n in folders.find_weights(folder / part, own).files]
    read = [*weights, *pipelines.model_files(models)]
    fetched = set[str]()
    while True:  # a file that is fetched may refer to more, as code does to what it imports
        found = companions.sort(folder, names, read, copy, parts)
        if not (new := {*weights, *found.needed, *found.optional} - fetched):
            return folder, names
        fetch(sorted(new), snapshot.name)
        fetched |= new


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        reason = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{name} is not a folder or file here, and could not be fetched from the Hub: {reason}"
        ) from error
