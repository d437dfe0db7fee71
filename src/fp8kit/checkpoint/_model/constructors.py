"""What decides, by their constructors' source, which attributes modules have. It imports torch."""

import ast
import builtins
import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch import nn

_LOOP = "layer loop"  # stands for the cause of what is set in a loop, or under `try` or `with`


class Origin(NamedTuple):
    """How a constructor sets one attribute.

    Attributes:
        calls: The calls whose results it may be given.
        causes: The arguments and other names that decide whether, or to which of them, it is set.
        is_always_built: Whether it is given some module, whichever branch the constructor takes.
        branch: The conditions under which it is built, as text, if one statement builds it.
        optional: The causes of all that the same constructor builds only under some conditions.
    """

    calls: tuple[ast.Call, ...]
    causes: frozenset[str]
    is_always_built: bool
    branch: str
    optional: Mapping[str, frozenset[str]]

    def sole_call(self, kind: type) -> ast.Call | None:
        """The call of this class, unless the attribute may be built in some other way too."""
        calls = [call for call in self.calls if _class_called(call) != "Identity"]
        return calls[0] if len(calls) == 1 and _class_called(calls[0]) == kind.__name__ else None


# By module and attribute. There is None for what was not set by the module's own constructor.
Origins: TypeAlias = dict[tuple[nn.Module, str], Origin | None]


@contextlib.contextmanager
def tracing() -> Iterator[Origins]:
    """Note the origins of the children and parameters of all modules that the block builds."""
    origins: Origins = {}
    hooks = nn.modules.module

    def note(module: nn.Module, name: str, value: object) -> None:
        frame = inspect.currentframe()
        while frame and (frame.f_code is note.__code__ or frame.f_globals is vars(hooks)):
            frame = frame.f_back
        origins[module, name] = None
        if frame and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            origins[module, name] = _origins_in(frame.f_code.co_filename).get(frame.f_lineno)

    with (
        hooks.register_module_module_registration_hook(note),
        hooks.register_module_parameter_registration_hook(note),
    ):
        yield origins


def fixed_arguments(call: ast.Call | None, kind: type) -> set[str]:
    """The parameters of a class that a call leaves at their defaults, or gives constants."""
    if not call or not all(word.arg for word in call.keywords):
        return set()
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return set()
    names = list(inspect.signature(kind).parameters)
    given = dict(zip(names, call.args, strict=False)) | {w.arg: w.value for w in call.keywords}
    varied = {name for name, value in given.items() if not isinstance(value, ast.Constant)}
    return set(names) - varied - {"config", "args", "kwargs"}


class _Assignment(NamedTuple):
    """`target` is such as `self.bias`, or a local name. `conditions` are those that it is under."""

    target: str
    statement: ast.Assign | ast.AnnAssign
    conditions: list[ast.expr]

    @property
    def values(self) -> list[ast.expr]:
        value = self.statement.value or ast.Constant(None)
        match value:  # a module stays the same when it is given a type
            case ast.Call(ast.Attribute(ast.Call() as built, "to" | "float")):
                value = built
        return [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]

    @property
    def branch(self) -> str:
        """Equal for assignments that build something under the very same conditions."""
        arms = [_builds(value) and "Identity" not in ast.unparse(value) for value in self.values]
        return str([*map(ast.dump, self.conditions), arms if len(arms) > 1 else ""])


@functools.lru_cache(maxsize=32)
def _origins_in(file: str) -> dict[int, Origin]:
    """The origin of what each line of a file's constructors sets."""
    found: dict[int, Origin] = {}
    for function in ast.walk(ast.parse(Path(file).read_bytes())):
        if not (isinstance(function, ast.FunctionDef) and function.name == "__init__"):
            continue
        by_target: dict[str, list[_Assignment]] = {}
        for each in _assignments(function.body, []):
            by_target.setdefault(each.target, []).append(each)
        arguments = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        optional: dict[str, frozenset[str]] = {}
        for target, group in by_target.items():
            calls = tuple(v for each in group for v in each.values if isinstance(v, ast.Call))
            tests = [test for each in group for test in each.conditions]
            causes = frozenset(_causes(tests, by_target, arguments))
            building = [each for each in group if any(map(_builds, each.values))]
            if tests and building and target.startswith("self."):
                optional[target.removeprefix("self.")] = causes
            only_calls = len(calls) == sum(len(each.values) for each in group)
            is_built = only_calls and not any(_class_called(call) == "Identity" for call in calls)
            always = is_built and _builds_always(function.body, target)
            branch = building[0].branch if len(building) == 1 else ""
            origin = Origin(calls, causes, always, branch, optional)
            for _, statement, _ in group:
                lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
                found |= dict.fromkeys(lines, origin)
    return found


def _builds_always(body: list[ast.stmt], target: str) -> bool:
    """Whether every way through some statements sets `target`, or raises."""
    for each in body:
        if isinstance(each, ast.Raise):
            return True
        if isinstance(each, ast.If):
            if _builds_always(each.body, target) and _builds_always(each.orelse, target):
                return True
        elif isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == target:
            return True
        if any(isinstance(node, ast.Return) for node in ast.walk(each)):
            break
    return False


def _assignments(body: list[ast.stmt], conditions: list[ast.expr]) -> Iterator[_Assignment]:
    for each in body:
        if isinstance(each, ast.Assign | ast.AnnAssign):
            target = each.targets[0] if isinstance(each, ast.Assign) else each.target
            choice = [each.value.test] if isinstance(each.value, ast.IfExp) else []
            yield _Assignment(ast.unparse(target), each, [*conditions, *choice])
        test = each.test if isinstance(each, ast.If) else ast.Name(_LOOP)
        otherwise = [*conditions, ast.UnaryOp(ast.Not(), test)]
        yield from _assignments(getattr(each, "body", []), [*conditions, test])
        yield from _assignments(getattr(each, "orelse", []), otherwise)
        if any(isinstance(node, ast.Return) for node in ast.walk(each)):
            conditions = otherwise


def _causes(
    tests: list[ast.expr], assigned: Mapping[str, list[_Assignment]], arguments: set[str]
) -> set[str]:
    """The names that expressions depend on, followed back through a constructor's assignments."""
    causes, followed, pending = set(), set(), list(tests)
    while pending:
        for name in _names(pending.pop()):
            if name in arguments or name not in assigned:
                causes.add("config" if name == "self.config" else name)
            if name not in followed:
                followed.add(name)
                pending += (x for each in assigned.get(name, ()) for x in each.values)
                pending += (x for each in assigned.get(name, ()) for x in each.conditions)
    return causes - vars(builtins).keys()


def _names(node: ast.AST) -> Iterator[str]:
    """The variables, and the attributes of `self`, that an expression reads."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        yield f"self.{node.attr}"
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


def _class_called(call: ast.Call) -> str:
    return ast.unparse(call.func).removesuffix("._from_config").rpartition(".")[2]


def _builds(value: ast.expr) -> bool:
    """Whether an expression may give a module or a parameter, going by the capitals of classes."""
    return isinstance(value, ast.Call) and bool(re.search("[A-Z]", ast.unparse(value.func)))
