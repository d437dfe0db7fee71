"""Writes the table of architectures that fp8kit ships, from the installed transformers.

    python tools/survey.py

It builds every model class on the meta device, with its default configuration.
"""

import contextlib
import importlib
import importlib.metadata
import json
import sys
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from fp8kit.checkpoint._model import survey
from fp8kit.checkpoint._model.architecture import TABLE


def versions() -> dict[str, str]:
    """Of the packages whose facts the table holds."""
    return {
        name: importlib.metadata.version(name) for name in ("transformers", "compressed-tensors")
    }


def classes_of(model_type: str) -> list[Any]:
    """The model classes that take this type's configuration, `AutoModel`'s first."""
    config = transformers.CONFIG_MAPPING[model_type]
    package = importlib.import_module(
        f"transformers.models.{model_type_to_module_name(model_type)}"
    )
    names = (n for n in sorted(dir(package)) if n[0].isupper() and "PreTrained" not in n)
    found = [
        getattr(package, n)
        for n in names
        if package._class_to_module.get(n, "").startswith("modeling")
    ]
    base = survey.base_class(config())
    kinds = [k for k in found if getattr(k, "config_class", None) is config and k is not base]
    return [base, *kinds] if base else kinds


def family(model_type: str) -> dict[str, Any]:
    """A model type's line of the table. Classes that cannot be built by default are left out."""
    kinds, classes = [], {}
    with contextlib.suppress(Exception):  # it needs another package, or has no default config
        kinds = classes_of(model_type)
    for kind in kinds:
        try:
            classes[kind.__name__] = survey.describe(
                kind, transformers.CONFIG_MAPPING[model_type]()
            )
        except Exception as error:
            print(f"left out: {kind.__name__}: {error!r:.120}", file=sys.stderr)
    if not classes:
        return {}
    (name, first), *others = classes.items()
    is_base = survey.base_class(transformers.CONFIG_MAPPING[model_type]()) is getattr(
        transformers, name, 0
    )
    return {
        **({"base": name} if is_base else {}),
        "linear": survey.linear_attributes(kinds[0]),
        "classes": {
            name: {"modules": {}} | first,
            **{n: _difference(first, each) for n, each in others},
        },
    }


def _difference(first: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """A class's fields, less what can be had from the first class of its type."""
    theirs, ours = first.get("modules", {}), fields.get("modules", {})
    under = max(("", f"{fields.get('prefix')}."), key=lambda p: sum(p + m in ours for m in theirs))
    lacks = [m for m in theirs if under + m not in ours]
    shared = {under + m: kind for m, kind in theirs.items()}
    if 2 * len(lacks) < len(theirs):
        added = {m: kind for m, kind in ours.items() if shared.get(m) != kind}
        fields = fields | {"under": under, "lacks": lacks, "modules": added}
    if "renames" in first and fields.get("renames") == first["renames"]:
        fields = fields | {"renames": "same"}
    return {key: value for key, value in fields.items() if value or key == "under"}


def table() -> str:
    """The whole file."""
    with survey.quietly():
        entries: dict[str, Any] = {
            "versions": versions(),
            "common": {"renames": survey.common_renames()},
        }
        entries |= {name: family(name) for name in sorted(CONFIG_MAPPING_NAMES)}
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(table())
