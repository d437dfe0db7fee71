"""How vLLM arranges a model's layers. Modules go by their names in the checkpoint.

The facts are in `vllm.jsonl`, which `tools/vllm_survey` takes from vLLM's own loading code. Its
first line holds what is true across architectures, and each other line one architecture. A
*pattern* there is a module's name with `#` for each number.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit.checkpoint._files import Source

TABLE = Path(__file__).with_name("vllm.jsonl")

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")

Group = tuple[str, ...]


@dataclass(frozen=True)
class Facts:
    """What vLLM does with one architecture's stored matrices, by pattern.

    Attributes:
        scaled: The matrices that have a place for a scale, each with its fused group, in order.
        wide: The matrices that have no place for a scale, each with its fused group.
        dropped: The matrices that vLLM does not use, and whose scales it passes over too.
        merged: The matrices that are stored as one, and that vLLM takes for several.
        skip: For each surveyed dialect, the matrices that their own name on a skip list does not
            keep wide, with the names that do. An empty list means that no name was found.
        widened: For each form, the wide matrices that still load, as vLLM multiplies the scale in.
        forms: For each part of the model (see `part_of`), whether each of `Survey.forms` loads.
    """

    architecture: str
    scaled: Mapping[str, Group]
    wide: Mapping[str, Group]
    dropped: frozenset[str]
    merged: frozenset[str]
    skip: Mapping[str, Mapping[str, list[str]]]
    widened: Mapping[str, list[str]]
    forms: Mapping[str, str]

    def known_as(self, pattern: str) -> str | None:
        """The surveyed pattern for a module. A base model's files lack the prefix of its heads'."""
        if pattern in self.scaled or pattern in self.wide:
            return pattern
        if "#" not in pattern:
            return None
        for known in (*self.scaled, *self.wide):
            related = known.partition(".")[2] == pattern or pattern.partition(".")[2] == known
            if related and known.count("#") == pattern.count("#"):
                return known
        return None

    def skip_needs(self, dialect: str, pattern: str) -> list[str] | None:
        """The skip list entries that keep a layer wide in a surveyed dialect.

        The result is None if the layer's own name does, and empty if no entry is known to.
        """
        return self.skip.get(dialect, {}).get(pattern)

    def widens(self, pattern: str, form: str) -> bool | None:
        """Whether a wide layer loads from FP8 in a form, if that is known."""
        forms = [each for each, patterns in self.widened.items() if pattern in patterns]
        return (form in forms or None) if forms else False

    def loads(self, part: str, form: str) -> bool | None:
        """Whether a part of the model loads in a form, if that is known."""
        marks = dict(zip(survey().forms, self.forms.get(part, ""), strict=False))
        return {"y": True, "n": False}.get(marks.get(form, "?"))


class Survey(NamedTuple):
    """The survey of vLLM: what holds across architectures, and each architecture's line.

    Attributes:
        forms: The ways of storing a layer that were tried (see `form_of`).
        fused: By the last part of a name, the layers beside it that it is usually fused with.
        wide: The ends of names, after the last number, of layers that no architecture scales.
        families: The families that vLLM has a class for (see `family_of`), rehearsed or not.
        refused: The model types that it cannot run with transformers' class, which is its fallback.
        lines: Each architecture's line, which is parsed only when it is needed.
        model_types: The architecture that stands for each model type.
    """

    version: str
    forms: list[str]
    fused: Mapping[str, Group]
    wide: frozenset[str]
    families: frozenset[str]
    refused: frozenset[str]
    lines: Mapping[str, str]
    model_types: Mapping[str, str]


@cache
def survey() -> Survey:
    """The table, which is read once."""
    first, *rest = TABLE.read_text(encoding="utf-8").splitlines()
    common = json.loads(first)
    lines: dict[str, str] = {}
    model_types: dict[str, str] = {}
    for line in rest:
        _, architecture, _, model_type, _ = line.split('"', 4)
        lines[architecture] = line
        model_types.setdefault(model_type, architecture)
    fused = _groups({"": common["fused"]})
    wide, families, refused = (
        frozenset(common[k].split()) for k in ("wide", "families", "refused")
    )
    return Survey(
        common["vllm"], common["forms"], fused, wide, families, refused, lines, model_types
    )


def facts_of(source: Source) -> Facts | None:
    """The facts about the architecture that config.json names, if it was surveyed."""
    name = source.class_name
    return _facts(name) if name in survey().lines else None


def family_of(architecture: str) -> str:
    """A class's name without its task. vLLM adapts a class to the other tasks of its family."""
    return re.sub(
        r"(For[A-Z]\w*|(LMHead|Chat|Embedding|Classification|Reward)?Model)$", "", architecture
    )


def pattern_of(module: str) -> str:
    """A module's name with `#` for each number."""
    return _NUMBER.sub("#", module)


def filled(patterns: Iterable[str], module: str) -> list[str]:
    """Patterns with a module's numbers in place of `#`, from the left."""
    numbers = _NUMBER.findall(module)
    return [pattern.replace("#", "{}").format(*numbers) for pattern in patterns]


def part_of(pattern: str, stacked: bool = False) -> str:
    """The part that the survey tries as one: a run of layers, its experts, or the unnumbered."""
    if stacked:
        return f"{pattern.rpartition('.')[0]} stacked"
    found = re.match(r".*\bexperts\.#\.|.*?#\.", pattern)
    return found[0] if found else ""


def form_of(dialect: str, kind: str, scale: str, inputs: str) -> str:
    """A way to store a layer.

    `inputs` is "dynamic", "none", or the name of a static scale. Where dynamic inputs have another
    strategy than is usual with such weights, it is added, as in "dynamic-token".
    """
    return f"{dialect} {kind} {scale} {inputs}"


def fused_group(source: Source, module: str) -> tuple[str, ...]:
    """The modules, this one included, that become one matrix. Some may not exist."""
    return fused_modules(source.class_name, source.model_type, module)


def fused_modules(class_name: str | None, model_type: str | None, module: str) -> tuple[str, ...]:
    """`fused_group` for a model that has no files."""
    dropped, endings = _module_facts(_surveyed(class_name, model_type), pattern_of(module)).fused
    stem = module.removesuffix(dropped)
    return tuple(stem + ending for ending in endings)


def never_quantized(source: Source, module: str) -> bool:
    """Whether vLLM builds this Linear without a place for a scale.

    If it builds the whole model so, the answer is no: other loaders can still use the result, and
    `check` says that vLLM cannot.
    """
    return _module_facts(_surveyed_architecture(source), pattern_of(module)).wide


def skip_names(source: Source, module: str) -> list[str]:
    """What a skip list must hold, besides the module's own name, for vLLM to leave it wide."""
    names = _module_facts(_surveyed_architecture(source), pattern_of(module)).skip_names
    return filled(names, module) if names else []


class _ModuleFacts(NamedTuple):
    fused: tuple[str, Group]  # the end of the module's own name, and that of each member's
    wide: bool
    skip_names: Group


def _surveyed_architecture(source: Source) -> str | None:
    return _surveyed(source.class_name, source.model_type)


def _surveyed(class_name: str | None, model_type: str | None) -> str | None:
    """The model's architecture, or else another with its model type, which is the best guess."""
    table = survey()
    return class_name if class_name in table.lines else table.model_types.get(model_type or "")


@lru_cache(maxsize=4096)
def _module_facts(architecture: str | None, pattern: str) -> _ModuleFacts:
    facts = _facts(architecture) if architecture else None
    if facts and (known := facts.known_as(pattern)):
        group = facts.scaled.get(known) or facts.wide[known]
        names = [name for needs in facts.skip.values() for name in needs.get(known, ())]
        endings = tuple(map(_tail, group)) if len(group) > 1 else ("",)
        fused = endings[group.index(known)], endings
        return _ModuleFacts(
            fused, known in facts.wide and bool(facts.scaled), (*dict.fromkeys(names),)
        )
    table, leaf = survey(), pattern.rpartition(".")[2]
    fused = (leaf, table.fused[leaf]) if leaf in table.fused else ("", ("",))
    return _ModuleFacts(fused, "#." in pattern and _tail(pattern) in table.wide, ())


def _tail(pattern: str) -> str:
    return pattern.rpartition("#.")[2]


@cache
def _facts(architecture: str) -> Facts:
    found: dict[str, Any] = json.loads(survey().lines[architecture])[2]
    return Facts(
        architecture,
        _groups(found.get("scaled", {})),
        _groups(found.get("wide", {})),
        frozenset(found.get("dropped", ())),
        frozenset(found.get("merged", ())),
        found.get("skip", {}),
        found.get("widened", {}),
        found.get("forms", {}),
    )


def _groups(packed: Mapping[str, str]) -> dict[str, Group]:
    """Each member's group, from `{stem: "a+b c"}`, in which a and b are fused."""
    groups = (
        tuple(stem + member for member in unit.split("+"))
        for stem, units in packed.items()
        for unit in units.split()
    )
    return {member: group for group in groups for member in group}
