"""Checks shared by every function that takes options."""

import operator
from collections.abc import Collection
from typing import Any


def require_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError`, listing the choices, unless `value` is one of them."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_integer(option: str, value: Any) -> int:
    """Return `value` as an `int`. Floats and bools raise `TypeError`."""
    if type(value) is int:  # which torch may be tracing as a symbol
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} must be an integer; got {value!r}")
    return operator.index(value)
