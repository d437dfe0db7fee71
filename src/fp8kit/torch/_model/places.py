"""Where in a model each linear weight of a checkpoint goes. transformers renames many."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fp8kit.checkpoint._planning.in_transformers import only_cuts_rows, only_stacks
from fp8kit.torch._model.experts import is_separable


class Places(NamedTuple):
    """Tensors' names in the checkpoint, by their names in the model.

    Attributes:
        linears: The weight of each Linear.
        converted: For each Linear whose weight is split, joined or permuted on loading, a source.
        fused: For each stored weight whose rows are only shared out, its Linear layers in order.
        embeddings: The weight of each Embedding.
        vectors: Each tensor with one axis, such as a norm's gain.
        stacks: For each stack of experts, each expert's matrices in the order of their rows.
    """

    linears: dict[str, str]
    converted: dict[str, str]
    fused: dict[str, list[str]]
    embeddings: dict[str, str]
    vectors: dict[str, str]
    stacks: dict[str, dict[int, list[str]]]


def find_places(model: PreTrainedModel, names: Iterable[str]) -> Places:
    """A tensor that transformers would split, transpose or permute is at most in `converted`."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    stacking = [p for each in converters if only_stacks(each) for p in each.source_patterns]
    state, modules = model.state_dict(), dict(model.named_modules())
    by_pattern = {p: each for each in converters for p in each.source_patterns}
    linears, embeddings, vectors, members = {}, {}, {}, []
    converted: dict[str, str] = {}
    fused: dict[str, list[str]] = {}
    for name in names:
        prefix = model.base_model_prefix
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        path, _, leaf = target.rpartition(".")
        if target not in state or path not in modules:
            continue
        if pattern is None and leaf == "weight" and is_linear(modules[path]):
            linears[path] = name
        elif pattern is not None and leaf == "weight" and is_linear(modules[path]):
            # `target` is the first of the weights that are made from this tensor.
            ends = by_pattern[pattern].target_patterns
            paths = [target.replace(ends[0], end).removesuffix(".weight") for end in ends]
            converted |= {each: name for each in paths if each in modules}
            if only_cuts_rows(by_pattern[pattern]) and len(modules.keys() & paths) == len(ends) > 1:
                fused[name] = paths
        elif pattern is None and leaf == "weight" and isinstance(modules[path], nn.Embedding):
            embeddings[path] = name
        elif pattern is None and state[target].ndim == 1:
            vectors[target] = name
        elif pattern in stacking and is_separable(modules[path]):
            members.append((stacking.index(pattern), target, name))
    stacks: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for _, target, name in sorted(members):
        number = [part for part in name.split(".") if part.isdecimal()][-1]
        stacks[target].setdefault(int(number), []).append(name)
    return Places(linears, converted, fused, embeddings, vectors, dict(stacks))


def is_linear(module: nn.Module) -> bool:
    """Subclasses with a forward of their own, such as routers, compute something else."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
