"""Phrases that error messages share."""

import os
from collections.abc import Mapping, Sequence

from fp8kit._system import shell_word


def and_more(names: Sequence[str], shown: int = 1) -> str:
    """The first few names, and a count of the others: "a, b and 3 more"."""
    others = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {others} more" if others > 0 else "")


def as_keywords(options: Mapping[str, object]) -> str:
    """Options as Python spells them. The backticks let the command line respell them as flags."""
    return f"`{', '.join(f'{name}={value!r}' for name, value in options.items())}`"


def quoted(word: str) -> str:
    """A word as a shell takes it, with escapes for whatever a terminal cannot show."""
    if word.isprintable():
        return shell_word(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def path_argument(path: str) -> str:
    """A path as a command takes it, so that it cannot be read as an option."""
    return quoted(f"./{path}" if path.startswith("-") else path)


def as_flags(options: Mapping[str, object]) -> str:
    """Options as a shell spells them. A list repeats its flag, and so does a dict, as KEY=VALUE."""
    options = {
        name: [f"{k}={v}" for k, v in given.items()] if isinstance(given, dict) else given
        for name, given in options.items()
    }
    return " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {quoted(str(value))}")
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
    )
