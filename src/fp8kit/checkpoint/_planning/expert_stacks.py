"""Finds the stored matrices of experts that transformers holds, and peft adapts, as one stack."""

import re
from collections import defaultdict
from typing import NamedTuple

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.experts import STACK_MEMBERS, methods_apart

_MATRIX = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)\.weight")


class ExpertStack(NamedTuple):
    """A 3-D parameter of a loaded model.

    Attributes:
        experts: Each expert's stored matrices, in the order of their rows.
        is_transposed: Whether it holds the transpose of each expert's rows.
    """

    experts: list[list[FileTensor]]
    is_transposed: bool


def expert_stacks(model: Source) -> dict[str, ExpertStack]:
    """By their names in the loaded model. Stacks that lack a matrix are left out."""
    modules: dict[str, dict[int, dict[str, FileTensor]]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if found := _MATRIX.fullmatch(name):
            modules[found[1]].setdefault(int(found[2]), {})[found[3]] = tensor
    known, stacks = architecture_of(model), {}
    for layout in reversed(known.layouts) if known else ():  # the model's own class wins
        rules = [tuple(rule.members) for rule in layout.renames if rule.action == "stack"]
        for module, experts in modules.items():
            # Without a rule that stacks them, they are parts of a stack with its usual name.
            sources = [(f"{module}.{leaf}", members) for leaf, members in STACK_MEMBERS.items()]
            sources += [(f"{module}.0.{members[0]}.weight", members) for members in rules]
            for source, members in sources:
                if all(experts.get(n, {}).keys() >= {*members} for n in range(len(experts))):
                    matrices = [[experts[n][m] for m in members] for n in range(len(experts))]
                    for name in layout.loaded_as(source):
                        stacks[name] = ExpertStack(matrices, bool(methods_apart(layout, name)))
    return stacks
