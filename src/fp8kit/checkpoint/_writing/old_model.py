"""What `overwrite` removes from a folder: the old model's own files, and no others."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from fp8kit._system import is_link
from fp8kit.checkpoint._files import folders, listing, pipelines, references, usual_names
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._writing.card import has_note


def old_files(folder: Path, new: Collection[str], keeps_preprocessing: bool) -> list[Path]:
    """The files that bear the `new` names or belong to an earlier model, in the order of removal.

    `config.json` goes first, so that no loader takes the rest for a model. A file that shows others
    to be the model's goes after them, so that a run that is killed still knows them next time.

    Args:
        folder: Where the result goes.
        new: The names of the result's files.
        keeps_preprocessing: Whether the old tokenizer, processor and sentence-transformers' modules
            serve the new model too, as they do one that is exported from memory.
    """
    top = [path.name for path in folder.glob("[!.]*") if not path.is_dir()]
    indexes = list(filter(usual_names.INDEXES.fullmatch, top))
    if folders.CONFIG in top:  # otherwise the folder may be a collection of models
        indexes += filter(folders.is_index, top)
    weights = [*filter(usual_names.WEIGHTS.fullmatch, top), *indexes]
    inner = [name for index in indexes for name in _listed_in(folder / index)]
    own = [usual_names.MODEL_SETTINGS, usual_names.DECLARATIONS, usual_names.ADAPTER_FILES]
    kinds = own if weights else []
    if weights and not keeps_preprocessing:
        kinds.append(usual_names.SENTENCE_SETTINGS)
        inner += [usual_names.GENERATION_CODE, *_module_files(folder)]
    if (weights and not keeps_preprocessing) or any(map(usual_names.VOCABULARY.fullmatch, new)):
        kinds.append(usual_names.PREPROCESSING)
        templates = (folder / usual_names.TEMPLATES).glob("*.jinja")
        inner += [f"{usual_names.TEMPLATES}/{path.name}" for path in templates]
    settings = [name for name in top if any(kind.fullmatch(name) for kind in kinds)]
    if weights and has_note(folder / usual_names.CARD):  # which would be false of the new model
        settings.append(usual_names.CARD)

    ranks = dict.fromkeys([*new, *settings], 2) | dict.fromkeys(inner, 1)
    ranks |= dict.fromkeys(weights, 3) | dict.fromkeys(indexes, 4)
    order = sorted(ranks, key=lambda name: (name != folders.CONFIG, ranks[name], name))
    paths = dict.fromkeys(_own(folder / name, folder) for name in order)
    return [path for path in paths if is_link(path) or path.exists()]


def old_files_of_pipeline(folder: Path, new: Collection[str], parts: Collection[str]) -> list[Path]:
    """As `old_files`, for a result with these `parts`. The old pipeline's own parts go too.

    Its index shows what those are, so it goes last. The parts' configs go first.
    """
    old, paths = pipelines.parts_in(folder), list[Path]()
    for part in sorted({*old, *parts}):
        if is_link(place := folder / part):
            paths.append(place)
        elif place.is_dir():
            paths += old_files(place, (), keeps_preprocessing=False)
            settings = (path for path in place.iterdir() if usual_names.is_setting(path.name))
            paths += sorted(path for path in settings if not path.is_dir())
    if old and has_note(folder / usual_names.CARD):
        paths.append(folder / usual_names.CARD)
    paths += old_files(folder, new, keeps_preprocessing=False)
    ranks = {folders.CONFIG: 0, folders.PIPELINE_INDEX: 2}
    return sorted(dict.fromkeys(paths), key=lambda path: ranks.get(path.name, 1))


def _listed_in(index: Path) -> set[str]:
    """The shards that a file lists, if it is an index of safetensors files."""
    with contextlib.suppress(CheckpointError):
        if folders.is_index(index.name):
            return set(folders.read_index(index).values())
    return set()


def _module_files(folder: Path) -> list[str]:
    return [
        f"{module}/{name}"
        for module in references.module_folders(folder) - {"", ".", ".."}
        for name in listing.names_in(folder / module)
        if usual_names.is_part_of_module(name) and not name.endswith("/")
    ]


def _own(path: Path, folder: Path) -> Path:
    """The files of a linked subfolder may serve other models too, so the link goes instead."""
    parents = (folder / parent for parent in reversed(path.relative_to(folder).parents[:-1]))
    return next(filter(is_link, parents), path)
