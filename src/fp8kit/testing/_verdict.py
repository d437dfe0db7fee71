"""What the results of all audits share."""

from typing import TYPE_CHECKING


class Verdict:
    """True if `ok` is. The first of its `_lines` can stand alone."""

    if TYPE_CHECKING:
        _lines: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.ok)  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

    def __repr__(self) -> str:
        # pytest shows this for a failed `assert`, and cuts what is long.
        return f"<{type(self).__name__} {self._lines[0]}>"
