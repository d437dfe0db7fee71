"""Griffe extensions that prepare the manual's API reference, and check what Zensical does not."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import yaml

_ROOT = Path(__file__).parents[1]
_DOCS = _ROOT / "docs"
_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
_PAGE = re.compile(r"`docs/([\w-]+\.md)`")


class Check(griffe.Extension):
    """Zensical has no hooks, and runs this only if it renders the reference, as under `--clean`."""

    def __init__(self) -> None:
        logging.getLogger("mkdocs.plugins.griffe").addHandler(_Fail(logging.WARNING))

    def on_package(self, **_: Any) -> None:
        """The navigation lists every page, and nothing else."""
        listed = set(_pages(yaml.safe_load((_ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]))
        present = {path.relative_to(_DOCS).as_posix() for path in _DOCS.rglob("*.md")}
        if listed != present:
            raise ValueError(
                f"the nav of mkdocs.yml lacks {sorted(present - listed)}, "
                f"and docs/ lacks {sorted(listed - present)}"
            )

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Each page that a docstring names exists."""
        for page in _PAGE.findall(obj.docstring.value) if obj.docstring else ():
            if not (_DOCS / page).is_file():
                raise ValueError(f"the docstring of {obj.path} names docs/{page}, which is absent")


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


class _Fail(logging.Handler):
    """Makes an error of a warning, such as that a documented parameter does not exist."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


def _pages(nav: Any) -> Iterator[str]:
    if isinstance(nav, str):
        yield nav
    else:
        for entry in nav.values() if isinstance(nav, dict) else nav:
            yield from _pages(entry)
