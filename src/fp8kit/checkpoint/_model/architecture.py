"""A checkpoint's architecture, from the table of `tools/survey.py` or from transformers itself."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._spec.extras import models_lack
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.inventory import Inventory
from fp8kit.checkpoint._model.layout import Layout, Rename
from fp8kit.checkpoint._results import CheckpointError

# A JSON object with one line for each model type, so that only that line need be parsed.
TABLE = Path(__file__).with_name("architectures.json")


class Architecture(NamedTuple):
    """`own` is the checkpoint's class and `base` is `AutoModel`'s. `live` if just built."""

    own: Layout
    base: Layout | None = None
    live: bool = False

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return (self.own, self.base) if self.base else (self.own,)


@functools.lru_cache(maxsize=16)
def table_entry(key: str) -> dict[str, Any] | None:
    """The table's line for a model type, for the "versions" read, or for what is "common"."""
    _, found, rest = TABLE.read_bytes().partition(f"\n{json.dumps(key)}:".encode())
    return json.loads(rest.partition(b"\n")[0].rstrip(b",")) if found else None


def architecture_of(source: Source) -> Architecture | None:
    """None if neither the table nor `consult_transformers` knows the model."""
    built: Architecture | None = source.facts.get("architecture")
    return built or surveyed_architecture(source)


def surveyed_architecture(source: Source) -> Architecture | None:
    """What the table says, even if transformers has been consulted since."""
    if "surveyed" not in source.facts:
        source.facts["surveyed"] = _from_table(source)
    found: Architecture | None = source.facts["surveyed"]
    return found


def _from_table(source: Source) -> Architecture | None:
    if not (classes := _class_names(source)):
        return None
    if (name := source.class_name) and name in classes:
        own = _surveyed(source, name)
    elif "auto_map" in (source.config or {}):
        return None
    else:  # the Auto classes go by the model type alone
        layouts = (_surveyed(source, each) for each in classes)
        own = min(layouts, key=lambda each: len(unplaced(source, each)))
    base = (table_entry(source.model_type or "") or {}).get("base", own.name)
    return Architecture(own, None if base == own.name else _surveyed(source, base))


def _class_names(source: Source) -> list[str]:
    return list((table_entry(source.model_type or "") or {}).get("classes", ()))


def _surveyed(source: Source, name: str) -> Layout:
    """A class of the model's type. The table stores each as its difference from the first."""
    family = table_entry(source.model_type or "") or {}
    first, fields = next(iter(family["classes"].values())), dict(family["classes"][name])
    under, lacks = fields.pop("under", None), fields.pop("lacks", ())
    if under is not None:
        shared = {under + m: kind for m, kind in first["modules"].items() if m not in lacks}
        fields["modules"] = shared | fields.get("modules", {})
    if fields.get("renames") == "same":
        fields["renames"] = first["renames"]
    fields["inventory"] = {"nodes": family["nodes"], **fields.get("inventory", {})}
    return _layout(name, fields, _attributes(source, "linear"), _attributes(source, "read"))


def inventories_of(model_type: str) -> list[Inventory]:
    """That of each class of a model type."""
    family = table_entry(model_type) or {}
    classes = family.get("classes", {}).values()
    return [Inventory(family["nodes"], **fields.get("inventory", {})) for fields in classes]


def is_spare(source: Source, name: str) -> bool:
    """Whether only another task's class uses a tensor, as with the pooler of a BERT tagger."""
    known = architecture_of(source)
    if not known or known.own.place(name) or known.own.loaded_as(name):
        return False
    if "classes" not in source.facts:
        source.facts["classes"] = [_surveyed(source, each) for each in _class_names(source)]
    return any(layout.loaded_as(name) for layout in source.facts["classes"])


def _attributes(source: Source, key: str) -> frozenset[str]:
    """The names that the table lists under a key for the model's type and those of its parts."""
    entries = map(table_entry, set(_model_types(source.config or {})))
    return frozenset(name for entry in entries if entry for name in entry.get(key, ()))


def _layout(
    name: str, fields: dict[str, Any], linear: frozenset[str], read: frozenset[str]
) -> Layout:
    common = table_entry("common") or {}
    renames = [Rename(*rename) for rename in (*fields.get("renames", ()), *common["renames"])]
    fields = fields | {"renames": renames, "inventory": Inventory(**fields["inventory"])}
    return Layout(name, **fields, linear_attributes=linear, read_attributes=read)


def _model_types(config: dict[str, Any]) -> Iterator[str]:
    """That of a model, and those of its parts."""
    yield str(config.get("model_type"))
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from _model_types(value)


def is_matrix(tensor: FileTensor) -> bool:
    """Whether a tensor is the 2-D weight of some module."""
    return len(tensor.shape) == 2 and tensor.module != tensor.name


def unplaced(source: Source, layout: Layout) -> list[str]:
    """The matrices for which a class has no module, unless it means to ignore them."""
    names = (name for name, tensor in source.tensors.items() if is_matrix(tensor))
    return [name for name in names if not (layout.place(name) or layout.ignores(name))]


def consult_transformers(source: Source, asked: bool = False, suspect: bool = False) -> None:
    """Have the installed transformers build this very model, if asked or if the table falls short.

    The architecture is then `live`, which also has the checkpoint rehearsed. A `suspect` checkpoint
    is built too, but it is no error if transformers is absent or too old.
    """
    if lack := models_lack():
        if asked:
            raise CheckpointError(f"`rehearse` needs {lack}")
        return
    if not (asked or suspect or _table_falls_short(source)):
        return
    try:
        from fp8kit.checkpoint._model import survey
        from fp8kit.checkpoint._model.attributes import read_attributes

        with survey.quietly():
            kind, config = survey.model_class(source), survey.model_config(source.plain_config)
            kinds = dict.fromkeys([kind, survey.base_class(config) or kind])
            read = _attributes(source, "read").union(read_attributes(kind))
            layouts = [
                _layout(k.__name__, survey.describe(k, config), frozenset(), read) for k in kinds
            ]
    except Exception as error:  # a broken install, or a constructor that meets a bad config
        source.facts["unbuilt"] = " ".join(str(error).split()) or type(error).__name__
    else:
        source.facts["architecture"] = Architecture(layouts[0], next(iter(layouts[1:]), None), True)


def _table_falls_short(source: Source) -> bool:
    if not (source.class_name and source.model_type):
        return False
    if known := architecture_of(source):
        strays = unplaced(source, known.own)
        return known.own.approximate or not all(is_spare(source, name) for name in strays)
    from importlib.metadata import version

    # The table names every model type of its own version, even those that it could not build.
    surveyed = (table_entry("versions") or {}).get("transformers")
    return table_entry(source.model_type) is not None or version("transformers") != surveyed
