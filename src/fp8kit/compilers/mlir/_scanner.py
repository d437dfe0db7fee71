"""A cursor over MLIR text, and errors that say where they are."""

import re
from typing import NoReturn

_BLANK = re.compile(r"(?:[ \t\r\n\0]++|//[^\r\n]*+)*+")
_EXCERPT = re.compile(r"[\w.]{1,24}|.", re.DOTALL)


class ParseError(ValueError):
    """Text that `from_attribute` refuses.

    Attributes:
        reason: What is wrong.
        position: The index in the text, from 0.
        line: The line of that character, from 1.
        column: Its column, from 1.

    >>> try:
    ...     from_attribute("dense<[1.0, 2]> : tensor<2xf8E5M2>")
    ... except ParseError as error:
    ...     print(error.position, error.line, error.column)
    12 1 13
    """

    __module__ = "fp8kit.compilers.mlir"

    def __init__(self, reason: str, position: int, line: int, column: int) -> None:
        super().__init__(reason, position, line, column)
        self.reason, self.position, self.line, self.column = reason, position, line, column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


class Scanner:
    """`position` is always at a token or the end: blanks and comments are already passed."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._move_to(0)

    def sees(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        if found := self.sees(token):
            self._move_to(self.position + len(token))
        return found

    def expect(self, token: str, what: str = "") -> None:
        if not self.accept(token):
            self.expected(what or repr(token))

    def take(self, pattern: re.Pattern[str]) -> str:
        """The next token if it matches, or else an empty string."""
        if not (match := pattern.match(self.text, self.position)):
            return ""
        self._move_to(match.end())
        return match[0]

    def expected(self, what: str, position: int | None = None) -> NoReturn:
        found = _EXCERPT.match(self.text, self.position if position is None else position)
        self.fail(f"expected {what}; got {repr(found[0]) if found else 'the end'}", position)

    def fail(self, reason: str, position: int | None = None) -> NoReturn:
        at = self.position if position is None else position
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        raise ParseError(reason, at, line, column)

    def _move_to(self, position: int) -> None:
        blank = _BLANK.match(self.text, position)
        self.position: int = blank.end() if blank else position
