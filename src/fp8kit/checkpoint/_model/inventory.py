"""Which tensors a class needs under any config, worked out without transformers.

A class is a tree of *nodes*. A node maps each attribute of a module to the number of another node,
or to `None` for a tensor. `inventory_survey.py` builds the trees from one config and from the
class's source, so the first character of each key says what other configs may change. This
is a layer whose attention is always there, and whose MLP is dense or sparse:

    {"!self_attn": 3, "~mlp": 5, "!input_layernorm": 0}

The comparison errs toward finding nothing absent. A module of uncertain class that has a matrix
unknown to its node is taken to be of some other class, and nothing in it is missed.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

ALWAYS = "!"  # the attribute is there, and of this class
SOME = "~"  # it is there, and other configs may give it another class
UNIFORM = "="  # the config decides, for all layers alike
VARIES = "?"  # it may differ from layer to layer
_MARKS = ALWAYS, SOME, UNIFORM, VARIES

# Keys that describe the module itself.
ITEMS = "#"  # the nodes that its numbered children may be
COUNT = "*"  # the config's dotted key that counts or lists those; "" if they only have no gaps
PART = "@"  # for a model that its config chooses: that config's key, and the surveyed model type
TOGETHER = "&"  # groups of children that it has all of, or none
UNSEEN = "+"  # the attributes that it has only under other configs

Node: TypeAlias = Mapping[str, Any]
# Stored names, split at their dots. A tensor is its number of axes.
_Stored: TypeAlias = dict[str, Any]

NUMBER = re.compile(r"(?:expert_)?(\d{1,9})")
_MOST_ITEMS = 10_000  # more than any model has layers, so that a damaged config takes no time
_SAME_UNLESS_STATED = {"num_decoder_layers": "num_layers"}


@dataclass(frozen=True)
class Inventory:
    """A class's tree.

    Attributes:
        ties: Groups of tensors that are one in memory, so that a checkpoint needs only one of each.
        ties_head: Whether the output head is tied if the config does not say.
    """

    nodes: Sequence[Node] = ({},)
    root: int = 0
    ties: Sequence[Sequence[str]] = ()
    ties_head: bool = False

    def holds(self, name: str) -> bool:
        """Whether the class may have a tensor of this name."""
        reached: list[int | None] = [self.root]
        for part in name.split("."):
            nodes = [self.nodes[number] for number in reached if number is not None]
            if any(part in node.get(UNSEEN, ()) for node in nodes):
                return True
            reached = [child for node in nodes for child in _children(node, part)]
        return None in reached

    def lacking(
        self,
        tensors: Mapping[str, int],
        config: Mapping[str, Any],
        classes_of: Callable[[str], Iterable["Inventory"]],
    ) -> list[str]:
        """The names that are absent from `tensors`, which has each tensor's number of axes.

        `classes_of` gives the classes of a model type, for the parts that the config chooses.
        """
        stored: _Stored = {}
        for name, axes in tensors.items():
            *parents, leaf = name.split(".")
            level = stored
            for parent in parents:
                if not isinstance(level.get(parent), dict):
                    level[parent] = {}
                level = level[parent]
            level.setdefault(leaf, axes)
        found = _Comparison(self.nodes, config, classes_of).compare(self.root, stored, "")
        usual = {slot.kind for slot in found.uniform if slot.is_filled}
        odd = (slot for slot in found.uniform if slot.kind in usual and not slot.is_filled)
        return [*found.lacking, *(slot.name for slot in odd)]


def _children(node: Node, name: str) -> list[int | None]:
    if NUMBER.fullmatch(name):
        return list(node.get(ITEMS, ()))
    return [node[mark + name] for mark in _MARKS if mark + name in node]


class _Slot(NamedTuple):
    """A `UNIFORM` attribute of one module. Those of one `kind` are all filled, or none is."""

    kind: tuple[str, int]
    name: str
    is_filled: bool


@dataclass
class _Fit:
    """How stored tensors compare with a node.

    Attributes:
        matches: How many of them it has.
        strangers: How many of them are matrices that it does not have.
    """

    lacking: list[str] = field(default_factory=list)
    uniform: list[_Slot] = field(default_factory=list)
    matches: int = 0
    strangers: int = 0

    def add(self, other: "_Fit") -> None:
        self.lacking += other.lacking
        self.uniform += other.uniform
        self.matches += other.matches
        self.strangers += other.strangers

    @property
    def distance(self) -> tuple[int, int, int]:
        return -self.matches, len(self.lacking), sum(not slot.is_filled for slot in self.uniform)


class _Comparison(NamedTuple):
    nodes: Sequence[Node]
    config: Mapping[str, Any]
    classes_of: Callable[[str], Iterable[Inventory]]
    is_absent: bool = False  # whether all of the enclosing layer is

    def compare(self, number: int, stored: _Stored, path: str) -> _Fit:
        """Compare the tensors under `path`, which is empty or ends in a dot, with a node."""
        node, fit = self.nodes[number], _Fit()
        groups = (group for group in node.get(TOGETHER, ()) if not stored.keys().isdisjoint(group))
        wanted = {*stored}.union(*groups)
        for key, child in node.items():
            mark, name = key[0], key[1:]
            if mark not in _MARKS or (mark == SOME and "position" in name and name not in stored):
                continue  # positions of another class may be computed, and so have no tensor
            if mark == UNIFORM:
                kind = re.sub(r"\d+", "#", path) + name, number
                fit.uniform.append(_Slot(kind, path + name, name in stored))
            if child is None:
                fit.lacking += [path + name] * (mark == ALWAYS and name not in stored)
                fit.matches += name in stored
            elif mark in (ALWAYS, SOME) or name in wanted:
                inner = _under(stored, name)
                fit.add(self._child(child, inner, f"{path}{name}.", is_certain=mark == ALWAYS))
        numbered = {int(found[1]): name for name in stored if (found := NUMBER.fullmatch(name))}
        for item in self._numbers(node, numbered, path) if ITEMS in node else ():
            name = numbered.get(item, str(item))
            inner, place = _under(stored, name), f"{path}{name}."
            within = self._replace(is_absent=not inner)
            fit.add(_best(within.compare(kind, inner, place) for kind in node[ITEMS]))
        if numbered and ITEMS not in node:  # experts that are stored apart, where it has stacks
            return _Fit(matches=1)
        for name, inner in stored.items():
            if not (_children(node, name) or name in node.get(UNSEEN, ())):
                fit.strangers += _matrices(inner)
        return fit

    def _child(self, number: int, stored: _Stored, path: str, is_certain: bool) -> _Fit:
        if PART not in self.nodes[number]:
            fit = self.compare(number, stored, path)
            if is_certain and ALWAYS + "weight" in self.nodes[number]:
                fit.strangers = 0  # a layer whose weight has another name lacks its weight
            return fit if is_certain else _best([fit])
        key, surveyed = self.nodes[number][PART]
        config = _lookup(self.config, key)
        if not isinstance(config, dict):
            config = {}
        if (model_type := config.get("model_type", surveyed)) == surveyed:
            return _best([self._replace(config=config).compare(number, stored, path)])
        fits = []
        for other in self.classes_of(str(model_type)):
            fit = self._replace(nodes=other.nodes, config=config).compare(other.root, stored, path)
            tied = {path + name for group in other.ties for name in group}
            fits.append(replace(fit, lacking=[name for name in fit.lacking if name not in tied]))
        return _best(fits)

    def _numbers(self, node: Node, stored: Iterable[int], path: str) -> Iterable[int]:
        """The numbered children that there must be. Any beyond the config's count are unused."""
        if (key := node.get(COUNT)) is None:
            return stored
        # A # stands for the number of the enclosing stage, as in `depths.#`.
        count = _lookup(self.config, key.replace("#", "".join(re.findall(r"\d+", path)[-1:])))
        if count is None and key in _SAME_UNLESS_STATED:
            count = self.config.get(_SAME_UNLESS_STATED[key])
        if isinstance(count, list):
            count = len(count)
        if type(count) is not int:
            count = max(stored, default=0 if key or self.is_absent else -1) + 1
        return range(min(count, _MOST_ITEMS))


def _best(fits: Iterable[_Fit]) -> _Fit:
    """The closest of a module's possible classes. If none has all its matrices, it is another."""
    possible = (fit for fit in fits if not fit.strangers)
    return min(possible, key=lambda fit: fit.distance, default=_Fit())


def _under(stored: _Stored, name: str) -> _Stored:
    inner = stored.get(name)
    return inner if isinstance(inner, dict) else {}


def _matrices(stored: _Stored | int) -> int:
    return sum(map(_matrices, stored.values())) if isinstance(stored, dict) else int(stored > 1)


def _lookup(config: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        if isinstance(config, list):
            config = {str(number): item for number, item in enumerate(config)}
        config = config.get(key) if isinstance(config, Mapping) else None
    return config
