"""Names, sizes and options, for a terminal."""

import ast
import re

from fp8kit._spec.messages import as_flags

# How the Python API names its options in messages: `skip`, or `scheme='block', force=True`.
_OPTIONS = (
    "adapter|against|bits|copy|device|dialect|dtype|file|force|formats|include|kv_cache|loader|max_kl"
    "|mixes|offset|overwrite|rehearse|rescale|revision|rounding|scales|scheduler|schemes?|seed|size|skip"
    "|static|subfolder|tensor_parallel|text|tokens|weights_only|window"
)
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_SEVERAL = rf"[\[{{]{_STRING}(?:[,:] {_STRING})*[\]}}]"  # a list or a dict
_KEYWORD = re.compile(rf"({_OPTIONS})\b(?:=(True|[\d.]+|{_STRING}|{_SEVERAL}))?")
_KEYWORDS = re.compile(rf"`{_KEYWORD.pattern}(?:, {_KEYWORD.pattern})*`")
_REPEATED = {"schemes": "scheme", "formats": "format"}  # one flag each time


def with_flags(message: str) -> str:
    """A message of the Python API, with its keywords respelled as flags."""

    def respelled(match: re.Match[str]) -> str:
        found = _KEYWORD.findall(match[0])
        try:
            return as_flags({_REPEATED.get(k, k): ast.literal_eval(v or "True") for k, v in found})
        except SyntaxError:  # it is part of a name that the user gave
            return match[0]

    return _KEYWORDS.sub(respelled, message)


def plain(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(count: float) -> str:
    """Bytes, in decimal units."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"
