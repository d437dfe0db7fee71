"""Phrases that error messages share."""

import shlex
from collections.abc import Mapping, Sequence


def and_more(names: Sequence[str], shown: int = 1) -> str:
    """The first few names, and a count of the others: "a, b and 3 more"."""
    others = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {others} more" if others > 0 else "")


def as_keywords(options: Mapping[str, object]) -> str:
    """Options as Python spells them. The backticks let the command line respell them as flags."""
    return f"`{', '.join(f'{name}={value!r}' for name, value in options.items())}`"


def as_flags(options: Mapping[str, object]) -> str:
    """Options as a shell spells them."""
    return " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {shlex.quote(str(value))}")
        for name, value in options.items()
    )
