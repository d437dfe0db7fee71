"""Where one class of transformers puts each stored weight, worked out without transformers."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fp8kit.checkpoint._model.inventory import Inventory

# What holds a matrix. "mixed" is for numbered modules of different kinds under one template.
Kind = Literal["linear", "linear subclass", "embedding", "Conv1D", "stack", "other", "mixed"]
LINEARS = ("linear", "linear subclass")

# What is done to a tensor on loading, besides renaming it. A "split" shares out the rows of a
# weight, and those of its scale alike.
Action = Literal["stack", "split", "convert"]

# What is to be feared for one of a layout's `read_attributes`, if its weight stays FP8 in memory.
READ_UNSCALED = "on a GPU, the model may read its weight without the scale"

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def template(name: str) -> str:
    """A name with # for each number of a layer or an expert."""
    return _NUMBER.sub("#", name)


class Rename(NamedTuple):
    """One of transformers' rules for the names of stored tensors.

    Attributes:
        scopes: It applies to what follows the first of these prefixes that a name has.
        pattern: A regular expression with one named group for each alternative.
        targets: What replaces the match. A tensor that is split has several.
        members: Of a stack, the names of each expert's matrices in the order of their rows.
    """

    scopes: Sequence[str]
    pattern: str
    targets: Sequence[str]
    action: Action | None = None
    members: Sequence[str] = ()

    def apply(self, name: str) -> list[str]:
        """The new names, or none if the rule does not match."""
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None or not (match := re.search(self.pattern, rest := name[len(scope) :])):
            return []
        return [
            scope + rest.replace(match[0], _filled(target, match), 1) for target in self.targets
        ]


def _filled(target: str, match: re.Match[str]) -> str:
    return re.sub(r"\\(\d)", lambda n: match[(match.lastindex or 0) + int(n[1])] or "", target)


class Place(NamedTuple):
    """The modules that receive a stored weight. For a stack, their names are its parameters'."""

    modules: tuple[str, ...]
    kind: Kind
    action: Action | None = None


@dataclass(frozen=True)
class Layout:
    """A class's facts. Modules go by their templates.

    Attributes:
        prefix: The name of the base model, which transformers adds or strips to fit.
        heads: The output embeddings, and the Linear layers that a task adds to the base model.
        tied: Modules that share their weight with another, or do under `tie_word_embeddings`.
        float32: Endings of the names of modules that are kept in float32.
        ignored: Regular expressions for the stored tensors that it drops without a word.
        experts_apart: Modules of stacks, with the quant_methods under which they are Linear layers.
        plain_stacks: Modules of stacks whose matrices are not transposed or interleaved.
        no_fp8_experts: Whether the fp8 dialect has no module for its experts on a GPU.
        generates: Whether it has `generate`.
        generates_in_parts: Whether `generate` calls a part of the model, and not first the whole.
        has_features: Whether it has methods such as `get_image_features`, which call one part.
        decoder: The module that is its language model, if it generates and has other parts.
        must_be_scaled: Regular expressions for the ends of weights' names. It loads no quantized
            checkpoint unless each finds a weight that has a scale in memory.
        dtype_clash: What transformers does wrong under compressed-tensors, if the model is 16-bit.
        approximate: Whether it has renames that `renames` cannot express.
        initialized: Linear layers that must have a `weight` at the end of loading.
        inventory: All the tensors that it needs.
        linear_attributes: The last parts of the names of Linear layers that `modules` may lack.
        read_attributes: The same for those whose weight the model uses besides calling the layer.
    """

    name: str
    prefix: str = ""
    modules: Mapping[str, Kind] = field(default_factory=dict)
    renames: Sequence[Rename] = ()
    heads: Sequence[str] = ()
    tied: Sequence[str] = ()
    float32: Sequence[str] = ()
    ignored: Sequence[str] = ()
    experts_apart: Mapping[str, Sequence[str]] = field(default_factory=dict)
    plain_stacks: Sequence[str] = ()
    no_fp8_experts: bool = False
    generates: bool = False
    generates_in_parts: bool = False
    has_features: bool = False
    decoder: str = ""
    must_be_scaled: Sequence[str] = ()
    dtype_clash: str = ""
    approximate: bool = False
    initialized: Sequence[str] = ()
    inventory: Inventory = field(default_factory=Inventory)
    linear_attributes: frozenset[str] = frozenset()
    read_attributes: frozenset[str] = frozenset()
    _places: dict[str, Place | None] = field(default_factory=dict, repr=False, compare=False)

    def renamed(self, name: str) -> str:
        """A tensor's name after the rules that only rename."""
        for rule in self.renames:
            if rule.action is None:
                name = next(iter(rule.apply(name)), name)
        return name

    def place(self, name: str) -> Place | None:
        """Where a stored weight goes, if anywhere."""
        # All of a layer's experts go to one stack, and there may be a hundred thousand of them.
        first = re.sub(r"(?<=experts\.)\d+(?=\.)", "0", name)
        for key in (first, name):
            if key not in self._places:
                self._places[key] = self._find(key)
            if (found := self._places[key]) and found.kind == "stack":
                break
        return found

    def loaded_as(self, name: str) -> list[str]:
        """The names in the model of a stored tensor of any kind. There are none if it is unused."""
        for names in (self._converted(name)[0], [name]):
            spellings = (each for target in names for each in self.spellings(target))
            if found := list(filter(self.inventory.holds, dict.fromkeys(spellings))):
                return found
        return []

    def action_on(self, name: str) -> Action | None:
        """What is done to a stored tensor of any kind."""
        return self._converted(name)[1]

    def _converted(self, name: str) -> tuple[list[str], Action | None]:
        renamed = self.renamed(name)
        converted = ((rule.apply(renamed), rule.action) for rule in self.renames if rule.action)
        return next((each for each in converted if each[0]), ([renamed], None))

    def spellings(self, path: str) -> tuple[str, ...]:
        """A name without the base model's prefix, with it, and as it is."""
        return path.removeprefix(f"{self.prefix}."), f"{self.prefix}.{path}", path

    def _find(self, name: str) -> Place | None:
        targets, action = self._converted(name)
        for exact in (True, False):
            for names, done in ((targets, action), ([name], None)):
                found = [self._module(each.removesuffix(".weight"), exact) for each in names]
                if known := [each for each in found if each]:
                    return Place(tuple(path for path, _ in known), known[0][1], done)
        return None

    def _module(self, path: str, exact: bool) -> tuple[str, Kind] | None:
        for each in self.spellings(path):
            parent, _, leaf = (key := template(each)).rpartition(".")
            if kind := self.modules.get(key):
                return each, kind
            if parent.removesuffix(".#") in self.experts_apart:
                return each, "linear"
            inside = self._root(key) in self._roots and "experts.#" not in key
            if not exact and leaf in self.linear_attributes and (inside or not parent):
                return (each, "linear") if inside else None
        return None

    def _root(self, path: str) -> tuple[str, ...]:
        """The first part of a name, or the first two in the base model."""
        return tuple(path.split(".")[: 1 + path.startswith(f"{self.prefix}.")])

    @functools.cached_property
    def _roots(self) -> set[tuple[str, ...]]:
        return set(map(self._root, self.modules))

    def unscaled_among(self, quantized: Iterable[str]) -> list[str]:
        """Those of `must_be_scaled` that find none of these modules."""
        weights = [f"{module}.weight" for module in quantized] if self.must_be_scaled else []
        return [p for p in self.must_be_scaled if not any(re.search(f"{p}$", w) for w in weights)]

    def ignores(self, name: str) -> bool:
        """Whether it has no use for a tensor, by design."""
        return any(re.search(pattern, self.renamed(name)) for pattern in self.ignored)
