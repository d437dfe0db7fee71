"""Experts that are stacked in 3-D tensors, seen as one matrix each: the form that keeps scales."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.layout import Layout, template

# The stacks of a module that transformers takes apart, with each expert's matrices.
STACK_MEMBERS: dict[str, tuple[str, ...]] = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}


def unstack(source: Source, method: str | None = None) -> Source:
    """The same bytes, with a tensor for each matrix of each expert, if transformers takes those.

    It stacks most models' experts again on loading. Others it takes apart only under some
    quant_methods: these are unstacked if `method` is one of them, or is "any".
    """
    stacks = (tensor for tensor in source.tensors.values() if len(tensor.shape) == 3)
    if not (any(stacks) and (known := architecture_of(source))):
        return source
    parts = [
        p for t in source.tensors.values() for p in _parts(t, known.own, source, method) or (t,)
    ]
    tensors = {part.name: part for part in parts}
    return dataclasses.replace(source, tensors=tensors) if len(tensors) == len(parts) else source


def _parts(
    stack: FileTensor, layout: Layout, source: Source, method: str | None
) -> list[FileTensor]:
    place = layout.place(stack.name) if len(stack.shape) == 3 and stack.size else None
    if not place or place.kind != "stack" or place.action:
        return []
    experts, _, leaf = stack.name.rpartition(".")
    count, rows, columns = stack.shape
    methods = methods_apart(layout, place.modules[0])
    if (
        methods
        and method in (*methods, "any")
        and columns % len(members := STACK_MEMBERS[leaf]) == 0
    ):
        width = columns // len(members)
        return [
            stack.matrix(expert).transposed(n * width, width)._replace(name=name)
            for expert in range(count)
            for n, member in enumerate(members)
            for name in [f"{experts}.{expert}.{member}.weight"]
        ]
    for members in (tuple(rule.members) for rule in layout.renames if rule.action == "stack"):
        if layout.place(f"{experts}.0.{members[0]}.weight") != place._replace(action="stack"):
            continue
        # Some checkpoints hold the transposes of their model's stacks.
        hidden = stack.shape[1 if leaf == "down_proj" else 2]
        if rows % len(members) or hidden != source.count("moe_latent_size", "hidden_size"):
            return []
        finer = stack._replace(shape=(count * len(members), rows // len(members), columns))
        names = (f"{experts}.{e}.{member}.weight" for e in range(count) for member in members)
        return [finer.matrix(number)._replace(name=name) for number, name in enumerate(names)]
    return []


def methods_apart(layout: Layout, module: str) -> list[str]:
    """The quant_methods under which a module's experts, if it is among any, are Linear layers.

    That counts only for stacks of transposes. Plain ones are treated as in any other model.
    """
    match = re.match(r".*\bexperts\b", module)
    if not match or template(match[0]) in layout.plain_stacks:
        return []
    return list(layout.experts_apart.get(template(match[0]), ()))


class Stack(NamedTuple):
    """A 3-D tensor of each expert's matrices, one below the other; or of the transpose of that."""

    name: str
    experts: list[list[FileTensor]]
    transposed: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns = self.experts[0][0].shape
        count, rows = len(self.experts), rows * len(self.experts[0])
        return (count, columns, rows) if self.transposed else (count, rows, columns)


def stacks_to_restore(source: Source, weights: Mapping[str, FileTensor]) -> Iterator[Stack]:
    """The stacks that the plain model needs in place of these weights' experts, if whole."""
    found = [name for name in weights if name.endswith(".experts.0.down_proj.weight")]
    if not (found and (known := architecture_of(source))):
        return
    for first in found:
        place, experts = known.own.place(first), first.removesuffix(".0.down_proj.weight")
        transposed = bool(place and methods_apart(known.own, place.modules[0]))
        # Without a place, transformers has no rule by which to stack them itself.
        stack = None if place else known.own.place(f"{experts}.down_proj")
        parent = stack and template(stack.modules[0]).rpartition(".")[0]
        if not (transposed or parent in known.own.plain_stacks):
            continue
        count = len({name.split(".")[-3] for name in weights if name.startswith(f"{experts}.")})
        for leaf, members in STACK_MEMBERS.items():
            names = [[f"{experts}.{e}.{member}.weight" for member in members] for e in range(count)]
            kinds = {
                (w.element, w.shape) if (w := weights.get(n)) else None for e in names for n in e
            }
            if len(kinds) == 1 and None not in kinds:
                matrices = [[weights[n] for n in each] for each in names]
                yield Stack(f"{experts}.{leaf}", matrices, transposed)
