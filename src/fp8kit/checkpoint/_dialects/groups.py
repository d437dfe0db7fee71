"""Which config group of compressed-tensors a module belongs to. Loaders differ on that."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from fp8kit.checkpoint._results import CheckpointError

Group = TypeVar("Group")

LINEAR = ("Linear", "Module")
EMBEDDING = ("Embedding", "Module")
_PATTERN = "re:"


class Groups(Generic[Group]):
    """The groups of a config, by their targets.

    A target, like an entry of `ignore`, is a module's name, the name of one of its classes, or
    "re:" and a regular expression for the start of its name.
    """

    def __init__(self, groups: Iterable[tuple[Sequence[str], Group]], ignore: Sequence[str]):
        groups = list(groups)
        # A target that several groups list belongs to the last, and has its place from the first.
        self._groups = {target: group for targets, group in groups for target in targets}
        self._listed_with = {target: targets for targets, _ in groups for target in targets}
        self._places = {target: place for place, target in enumerate(self._groups)}
        self._patterns = {t: _compiled(t) for t in sorted(self._groups) if t.startswith(_PATTERN)}
        self._ignored = set(ignore)
        self._ignoring = [_compiled(entry) for entry in ignore if entry.startswith(_PATTERN)]

    @functools.cached_property
    def are_alike(self) -> bool:
        """Whether it makes no difference which target matches."""
        groups = list(self._groups.values())
        return all(group == groups[0] for group in groups)

    def ignores(self, module: str, classes: Sequence[str] = LINEAR) -> bool:
        """Whether `ignore` has the module, which overrides every target."""
        is_listed = not self._ignored.isdisjoint((module, *classes))
        return is_listed or any(matches(module) for matches in self._ignoring)

    def matching(self, module: str, classes: Sequence[str] = LINEAR) -> list[Group]:
        """The group of each target that matches, in compressed-tensors' order of precedence.

        That is the exact name, then patterns in alphabetical order, and then classes.
        """
        targets = [*self._naming(module), *sorted(self._groups.keys() & classes)]
        if not targets or self.ignores(module, classes):
            return []
        return [self._groups[target] for target in targets]

    def in_transformers(self, module: str, classes: Sequence[str] = LINEAR) -> Group | None:
        """The group that compressed-tensors itself chooses."""
        return next(iter(self.matching(module, classes)), None)

    def first_to_name(self, module: str) -> Group | None:
        """The group of the config's first name or pattern that matches, which servers choose."""
        target = min(self._naming(module), key=self._places.__getitem__, default=None)
        return None if target is None else self._groups[target]

    def singling_out(self, module: str, children: Iterable[str]) -> Group | None:
        """The group of a module that has others in it, as compressed-tensors finds an attention's.

        One of the group's targets must name the module, and neither its parent nor a child.
        """
        winner = next(self._naming(module), None)
        if winner is None or self.ignores(module, ("Module",)):
            return None
        relatives = module.rpartition(".")[0], *children
        own = set(self._naming(module)).difference(*map(self._naming, relatives))
        return None if own.isdisjoint(self._listed_with[winner]) else self._groups[winner]

    def _naming(self, module: str) -> Iterator[str]:
        if module in self._groups:
            yield module
        yield from (target for target, matches in self._patterns.items() if matches(module))


def _compiled(target: str) -> Callable[[str], object]:
    try:
        return re.compile(target.removeprefix(_PATTERN)).match
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(f"the quantization config has an invalid pattern: {error}") from None
