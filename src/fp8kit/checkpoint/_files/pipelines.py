"""A pipeline of diffusers: a folder whose model_index.json lists its parts, each in a subfolder."""

import contextlib
import itertools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fp8kit.checkpoint._files import folders, usual_names
from fp8kit.checkpoint._results import CheckpointError


def is_pipeline(names: Collection[str]) -> bool:
    """By a folder's files. Early pipelines keep their one model at the top, and count as that."""
    is_a_model = folders.CONFIG in names and any(map(usual_names.WEIGHTS.fullmatch, names))
    return folders.PIPELINE_INDEX in names and not is_a_model


def parts_of(index: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """The name of each part, with the library or the module that has its class."""
    parts = {
        name: entry[0]
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2
        if all(isinstance(each, str) for each in entry)
    }
    for name in (name for name in parts if not re.fullmatch(r"\w[\w-]*", name)):
        raise CheckpointError(f"{folders.PIPELINE_INDEX} lists {name!r}, which is no folder's name")
    # Several ControlNets or adapters have one entry, and all but the first a numbered folder.
    for name in [name for name in parts if re.search("Multi(ControlNet|Adapter)", index[name][1])]:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        further = itertools.takewhile(lambda each: (folder / each).is_dir(), numbered)
        parts |= dict.fromkeys(further, parts[name])
    return parts


def parts_in(folder: Path) -> dict[str, str]:
    """Those of the index in a folder. There are none if it is absent or damaged."""
    with contextlib.suppress(CheckpointError):
        return parts_of(folders.read_object(folder / folders.PIPELINE_INDEX) or {}, folder)
    return {}


def models_among(parts: Collection[str], names: Collection[str]) -> dict[str, list[str]]:
    """The parts that have weights, each with the names of the files at its top."""
    split = [name.partition("/") for name in names if name.count("/") == 1]
    files = {part: [own for top, _, own in split if top == part] for part in parts}
    return {
        part: own
        for part, own in files.items()
        if any(x.endswith(".safetensors") or usual_names.WEIGHTS.fullmatch(x) for x in own)
        or folders.CONFIG in own
    }


def model_files(models: Mapping[str, list[str]]) -> list[str]:
    """Their configs, and their weights in every variant. A result has its own in their place."""
    usual = usual_names.WEIGHTS, usual_names.INDEXES
    return [
        f"{part}/{name}"
        for part, names in models.items()
        for name in names
        if name == folders.CONFIG or folders.is_index(name) or any(x.fullmatch(name) for x in usual)
    ]
