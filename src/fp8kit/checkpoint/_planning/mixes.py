"""Mixes of schemes: which layers each pattern of `scheme={PATTERN: NAME}` picks."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias, get_args

from fp8kit._spec import patterns
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.selection import FUSED_WITH_SKIPPED, Selection, unit_of
from fp8kit.checkpoint._results import CheckpointError

Schemes: TypeAlias = SchemeName | Mapping[str, SchemeName]
# Patterns in their order of precedence, each with the name of its scheme.
Mix: TypeAlias = tuple[tuple[str, str], ...]

REST = "*"
_NOT_LITERAL = re.compile(r"^re:|[*?[]")


def split_schemes(scheme: Schemes | None) -> tuple[str | None, Mix]:
    """The scheme of the layers that no pattern matches, if it is given, and the patterns."""
    given = (
        dict(scheme) if isinstance(scheme, Mapping) else {} if scheme is None else {REST: scheme}
    )
    for pattern, name in given.items():
        if not (isinstance(pattern, str) and pattern):
            raise CheckpointError(f"`scheme` needs a pattern for {name!r}; got {pattern!r}")
        require_choice("scheme", name, get_args(SchemeName))
    return given.pop(REST, None), tuple(given.items())


def patterns_by_weight(source: Source, mix: Mix) -> dict[str, str]:
    """For each matrix that a pattern matches: its module's exact name, or else the first match.

    Patterns without wildcards are looked up, so thousands of them cost no more than one.
    """
    places = {pattern: place for place, (pattern, _) in enumerate(mix)}
    literals = {p.strip("."): p for p in places if not _NOT_LITERAL.search(p)}
    try:
        tests = {p: patterns.matcher(p) for p in places if _NOT_LITERAL.search(p)}
    except ValueError as error:
        raise CheckpointError(f"`scheme` {error}") from None
    found = {}
    for name, tensor in source.tensors.items() if mix else ():
        if not structure.role_of(tensor, source):
            continue
        if exact := literals.get(tensor.module):
            found[name] = exact
            continue
        matches = [literals[run] for run in _runs_of_parts(name) if run in literals]
        matches += [p for p, test in tests.items() if test(tensor.module) or test(name)]
        if matches:
            found[name] = min(matches, key=places.__getitem__)
    return found


def _runs_of_parts(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[a:b]) for a, b in itertools.combinations(range(len(parts) + 1), 2))


def require_all_used(
    mix: Mix, matched: Mapping[str, str], skipped: Mapping[str, str], selection: Selection
) -> None:
    """Raise for a pattern that decides no layer's scheme, unless the caller skipped its layers."""

    def is_asked_for(name: str) -> bool:
        why = skipped[name]
        return name in selection.wide or why == FUSED_WITH_SKIPPED or why.startswith("--skip")

    used = {p for name, p in matched.items() if name not in skipped or is_asked_for(name)}
    for pattern in (pattern for pattern, _ in mix if pattern not in used):
        if wide := next((name for name, p in matched.items() if p == pattern), None):
            raise CheckpointError(
                f"the pattern {pattern!r} of `scheme` matches only matrices that stay wide, such "
                f"as {wide} ({skipped[wide]}): drop it, or ask for them with `include`"
            )
        raise CheckpointError(
            f"the pattern {pattern!r} of `scheme` matches no matrix that an earlier pattern or an "
            f"exact name has not taken: put narrower patterns first, and {patterns.advice(pattern)}"
        )


def require_whole_units(source: Source, kinds: Mapping[str, str]) -> None:
    """Raise if modules that servers join into one would get different kinds of scheme."""
    firsts: dict[str, str] = {}
    for module, kind in kinds.items():
        first = firsts.setdefault(unit_of(source, module), module)
        if kinds[first] != kind:
            joined = "stack a layer's experts" if structure.experts_of(module) else "fuse them"
            raise CheckpointError(
                f"`scheme` gives {kinds[first]} to {first} and {kind} to {module}, but loaders "
                f"{joined}: give them one scheme"
            )
