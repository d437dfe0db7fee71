"""The `targets` of a config group in compressed-tensors, when a model has several groups."""

import re
from collections.abc import Iterable, Sequence

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._model.selection import loader_names


def targets_of(source: Source, groups: Sequence[Sequence[FileTensor]]) -> list[list[str]]:
    """For each group of weights, targets that match its modules in every loader, and no others.

    vLLM renames exact targets as it does tensors, so modules are listed as they are stored. The
    other names that loaders give them share one pattern, because compressed-tensors logs each
    target that matches nothing. A layer's experts are listed by the first, for which vLLM asks.
    """
    listed = [[w for w in group if not re.search(r"\bexperts\.[1-9]", w.name)] for group in groups]
    # A name that two groups would have goes to the one that stores a module under it.
    owners = {_unit(w.module): n for n, group in enumerate(listed) for w in group}
    targets = []
    for number, group in enumerate(listed):
        exact = (name for w in group for name in (w.module, *vllm.skip_names(source, w.module)))
        names = (_unit(name) for w in group for name in (w.module, *loader_names(source, w)))
        own = [name for name in dict.fromkeys(names) if owners.setdefault(name, number) == number]
        kept = [name for name in dict.fromkeys(exact) if owners[_unit(name)] == number]
        if structure.experts_of(group[0].module):
            pattern = rf"({_alternatives(own)})(\.|$)"
        else:  # transformers takes any pattern that has this word for that of the routed experts
            pattern = f"({_alternatives(own)})$".replace("experts", "expert[s]")
        targets.append([*kept, f"re:{pattern}"])
    return targets


def _unit(module: str) -> str:
    return structure.experts_of(module) or module


def _alternatives(names: Iterable[str]) -> str:
    """A regular expression for these names. Those that differ in their layer's number share one."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        found = re.fullmatch(r"((?:.*?\.)??)(\d+)(\..*|)", name)
        before, number, after = found.groups() if found else (name, "", "")
        numbers.setdefault((before, after), []).append(number)
    return "|".join(
        f"{re.escape(before)}({'|'.join(each)}){re.escape(after)}".replace("()", "")
        for (before, after), each in numbers.items()
    )
