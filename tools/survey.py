"""Writes the table of architectures that fp8kit ships, from the installed transformers.

    python tools/survey.py [MODEL_TYPE ...]

It builds every model class on the meta device, with its default configuration. That takes minutes,
so it can be given the model types to survey again, and then keeps the other lines as they are.
"""

import contextlib
import importlib
import importlib.metadata
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from fp8kit.checkpoint._model import survey
from fp8kit.checkpoint._model.architecture import TABLE
from fp8kit.checkpoint._model.attributes import linear_attributes, read_attributes
from fp8kit.checkpoint._model.inventory import ITEMS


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
            classes[kind.__name__] = _describe(kind, transformers.CONFIG_MAPPING[model_type]())
        except Exception as error:
            print(f"left out: {kind.__name__}: {error!r:.120}", file=sys.stderr)
    if not classes:
        return {}
    nodes: list[dict[str, Any]] = []
    for fields in classes.values():
        _pool(fields["inventory"], nodes)
    (name, first), *others = classes.items()
    is_base = survey.base_class(transformers.CONFIG_MAPPING[model_type]()) is getattr(
        transformers, name, 0
    )
    return {
        **({"base": name} if is_base else {}),
        "linear": linear_attributes(kinds[0]),
        **({"read": read} if (read := read_attributes(kinds[0])) else {}),
        "nodes": nodes,
        "classes": {
            name: {"modules": {}} | first,
            **{n: _difference(first, each) for n, each in others},
        },
    }


def _describe(kind: Any, config: Any) -> dict[str, Any]:
    if hasattr(text := getattr(config, "text_config", config), "enable_moe_block"):
        text.enable_moe_block = True  # or Gemma 4 has no experts
    try:
        return survey.describe(kind, config)
    except TypeError:
        return survey.describe(kind, with_all_sizes(config))


def with_all_sizes(config: Any) -> Any:
    """Some default configurations leave a size open that the model needs. Any will do here."""
    for part in (config, config.get_text_config()):
        for name, value in list(vars(part).items()):
            if value is None and re.search("(head_dim|_heads|_experts|_size|_per_tok)$", name):
                setattr(part, name, 8)
    return config


def _pool(inventory: dict[str, Any], pool: list[dict[str, Any]]) -> None:
    """Move a class's nodes to those that all classes of its type share. Children come first."""
    numbers: list[int] = []
    for node in inventory.pop("nodes"):
        node |= {key: numbers[child] for key, child in node.items() if type(child) is int}
        node |= {ITEMS: sorted({numbers[item] for item in node[ITEMS]})} if ITEMS in node else {}
        pool += [node] * (node not in pool)
        numbers.append(pool.index(node))
    inventory["root"] = numbers[inventory["root"]]
    for key in [key for key, value in inventory.items() if not value]:
        del inventory[key]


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


def table(only: Sequence[str] = ()) -> str:
    """The whole file."""
    kept = {k: v for k, v in json.loads(TABLE.read_text()).items() if k not in only} if only else {}
    with survey.quietly():
        entries: dict[str, Any] = {
            "versions": versions(),
            "common": {"renames": survey.common_renames()},
        }
        for name in sorted(CONFIG_MAPPING_NAMES):
            entries[name] = kept[name] if name in kept else family(name)
    if kept and kept["versions"] != entries["versions"]:
        sys.exit("the table is of other versions: survey all model types")
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CONFIG_MAPPING_NAMES.keys():
        sys.exit(f"transformers has no model type {min(unknown)}")
    TABLE.write_text(table(sys.argv[1:]))
