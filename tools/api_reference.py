"""A Griffe extension that prepares the docstrings for the manual's API reference."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
_PAGE = re.compile(r"`docs/([\w-]+\.md)`")


class Prepare(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Link pages, and fence examples, whose prompts Markdown would read as quotations."""
        if obj.docstring:
            linked = _PAGE.sub(r"[the manual](../\1)", obj.docstring.value)
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", linked)

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """Document `verb = _traceable(function)` as that function."""
        for name, member in list(mod.members.items()):
            value = None if member.is_alias else getattr(member, "value", None)
            if isinstance(value, griffe.ExprCall) and str(value.function) == "_traceable":
                mod.members[name] = griffe.Alias(
                    name, value.arguments[0].canonical_path, parent=mod
                )
