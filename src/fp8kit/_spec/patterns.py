"""Patterns that pick layers by name."""

import fnmatch
import re
from collections.abc import Callable, Iterable


def matcher(pattern: str) -> Callable[[str], object]:
    """A glob matches whole parts of a dotted name, and `re:` starts a regular expression."""
    if not pattern.startswith("re:"):
        matches = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*")).match
        return lambda name: matches(f".{name}.")
    try:
        return re.compile(pattern[3:]).match
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern} is not a regular expression: {error}") from None


def listed(given: str | Iterable[str]) -> list[str]:
    """One pattern or several, each once and in a fixed order."""
    return sorted({given} if isinstance(given, str) else set(given))


def advice(pattern: str) -> str:
    """What to say of a pattern that matches nothing."""
    if pattern.startswith("re:"):
        return 'it must match from the start of a name, as in "re:.*down_proj"'
    return 'give one glob each time, for whole parts of a name, as in "layers.*.mlp"'
