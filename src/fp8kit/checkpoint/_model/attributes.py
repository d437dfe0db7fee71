"""What the source file of a transformers class does with its Linear layers, under any config."""

import ast
import functools
import inspect
import re
import sys


@functools.cache
def linear_attributes(kind: type) -> list[str]:
    """Attributes to which the class's source file assigns nothing but `nn.Linear`.

    They stand for the layers that only some configurations have.
    """
    made: dict[str, set[str]] = {}
    for node in ast.walk(_file_of(kind)):
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Attribute):
            value = node.value
            choices = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
            calls = {ast.unparse(each.func) for each in choices if isinstance(each, ast.Call)}
            made.setdefault(target.attr, set()).update(calls - {"nn.Identity"})
    return sorted(name for name, calls in made.items() if calls == {"nn.Linear"})


def read_attributes(kind: type) -> list[str]:
    """The `linear_attributes` whose weight, or its dtype, the model uses besides calling them."""
    read = set()
    for function in ast.walk(_file_of(kind)):
        if isinstance(function, ast.FunctionDef) and not _SETS_UP.search(function.name):
            uses = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
            harmless = [use.value for use in uses if use.attr in ("shape", "size", "device")]
            weights = (use for use in uses if use.attr == "weight" and use not in harmless)
            read |= {use.value.attr for use in weights if isinstance(use.value, ast.Attribute)}
    return sorted(read.intersection(linear_attributes(kind)))


# The names of methods that build or rebuild a model, and do not run it.
_SETS_UP = re.compile(r"(^|_)(init|initialize|tie|resize|reset)(_|$)|^[gs]et_\w+_embeddings$")


@functools.lru_cache(maxsize=1)
def _file_of(kind: type) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[kind.__module__]))
