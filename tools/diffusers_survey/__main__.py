"""Writes the table of diffusers' classes that fp8kit ships, from the installed diffusers.

    PYTHONPATH=tools python -m diffusers_survey [CLASS ...]

It builds every class on the meta device, and then quantizes, loads and runs a tiny model of each
transformer and UNet. It prints those that do not work. Given classes, it keeps the other lines.
"""

import importlib.metadata
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import diffusers
from diffusers.models.model_loading_utils import _CLASS_REMAPPING_DICT
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from fp8kit.checkpoint._model.diffusers import TABLE, ModelClass, table

from diffusers_survey import structure, tiny, trial


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("diffusers", "torchao")}


def save(classes: dict[str, Any]) -> None:
    """One line for each class, so that a change is easy to review."""
    head = {
        "versions": versions(),
        "methods": sorted(AUTO_QUANTIZER_MAPPING),
        "remapped": _CLASS_REMAPPING_DICT,
    }
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in sorted(classes.items()))
    TABLE.write_text(json.dumps(head)[:-1] + ', "classes": {\n' + ",\n".join(lines) + "\n}}\n")
    table.cache_clear()


def runs(kind: Any, known: ModelClass, changes: dict[str, Any]) -> bool:
    """With every layer quantized that `check` would pass, even those that usually stay wide."""
    layers = [
        name
        for name, _ in tiny.model_of(kind, **changes).named_modules()
        if known.kind_of(name) == "linear" and not known.keeps_in_float32(name)
    ]
    with tempfile.TemporaryDirectory() as folder:
        try:
            include = [f"re:({'|'.join(layers)})$"] if layers else []
            trial.run(kind, Path(folder), changes, include=include)
        except Exception as error:
            print(f"does not run: {kind.__name__}: {error!r:.300}", flush=True)
            return False
    return True


def main(only: list[str]) -> None:
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    kinds = tiny.classes()
    if unknown := set(only) - kinds.keys():
        sys.exit(f"diffusers has no model class {min(unknown)}")
    if only and table()["versions"] != versions():
        sys.exit("the table is of other versions: survey all classes")
    classes = {k: v for k, v in table()["classes"].items() if k not in only} if only else {}
    names = only or list(kinds)
    classes |= {name: found for name in names if (found := structure.describe(kinds[name]))}
    save(classes)  # quantizing goes by it
    for name in (name for name in names if name in classes and tiny.is_denoiser(kinds[name])):
        known = ModelClass(name, **classes[name])
        if all(runs(kinds[name], known, each) for each in ({}, *tiny.VARIANTS.get(name, ()))):
            classes[name]["runs"] = True
    save(classes)


if __name__ == "__main__":
    main(sys.argv[1:])
