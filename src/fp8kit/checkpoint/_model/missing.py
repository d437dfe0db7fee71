"""The tensors that a model needs and its files lack. Loaders would fill them at random."""

import re
from collections.abc import Iterator, Mapping

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import (
    Architecture,
    architecture_of,
    inventories_of,
    is_spare,
    unplaced,
)
from fp8kit.checkpoint._model.layout import Layout, template

# A layer's module of experts, an expert's number, and the tensor's name within the expert.
_OF_AN_EXPERT = re.compile(r"(.*\bexperts\.(?:expert_)?)(\d{1,5})\.(.*)")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


def missing_tensors(source: Source, tensors: Mapping[str, FileTensor]) -> list[str]:
    """Their names, given the model's `tensors` without any scales. It errs toward naming none."""
    axes: dict[str, int] = {}  # of each tensor, with the first expert standing for all
    experts: dict[str, dict[int, set[str]]] = {}
    for name, tensor in tensors.items():
        if found := "experts." in name and _OF_AN_EXPERT.fullmatch(name):
            experts.setdefault(found[1], {}).setdefault(int(found[2]), set()).add(found[3])
            name = f"{found[1]}0.{found[3]}"
        axes[name] = len(tensor.shape)
    known = None if source.in_mistrals_form else architecture_of(source)
    if not known or not _can_be_judged(source, known):
        return [*source.absent, *_layers(source), *_experts(source, experts, None)]

    layout = _class_to_fill(source, known)
    loaded = {
        each: count
        for name, count in axes.items()
        for each in layout.loaded_as(name) or _unknown(layout, name)
    }
    filled = {*loaded, *_tied_to(source, layout, loaded)}
    lacking = layout.inventory.lacking(loaded, source.config or {}, inventories_of)
    listed = (name for name in source.absent if not layout.ignores(name))
    return [
        *(name for name in listed if set(layout.loaded_as(name)) - filled),
        *(name for name in source.absent if _OF_AN_EXPERT.fullmatch(name)),
        *(name for name in lacking if name not in filled),
        *_experts(source, experts, layout),
    ]


def _can_be_judged(source: Source, known: Architecture) -> bool:
    """Whether its names are transformers' own. Code that comes with a model may have others."""
    if source.class_name not in (None, known.own.name):  # a class that the table lacks
        return False
    if "auto_map" not in (source.config or {}):
        return not known.own.approximate
    return all(is_spare(source, name) for name in unplaced(source, known.own))


def _class_to_fill(source: Source, known: Architecture) -> Layout:
    """The config's class, unless only its base model was saved, as sentence-transformers does."""
    own = known.own
    prefix = f"{own.prefix}."
    if not (known.base and any(module.startswith(prefix) for module in own.modules)):
        return own
    is_bare = not any(name.startswith(prefix) for name in source.tensors)
    has_head = any(f"{head}.weight" in source.tensors for head in own.heads)
    is_unused = source.sentence_model or (is_bare and not own.generates)
    return known.base if not source.class_name or (is_unused and not has_head) else own


def _unknown(layout: Layout, name: str) -> list[str]:
    """Where a tensor of a module that the survey did not see would go."""
    return [] if layout.ignores(name) else list(layout.spellings(layout.renamed(name)))


def _tied_to(source: Source, layout: Layout, loaded: Mapping[str, int]) -> Iterator[str]:
    """The tensors that get their values from one that is stored."""
    stated = source.setting("tie_word_embeddings"), (source.config or {}).get("tie_word_embeddings")
    ties_head = layout.inventory.ties_head if stated == (None, None) else any(stated)
    for group in layout.inventory.ties:
        tied = [n for n in group if ties_head or n.removesuffix(".weight") not in layout.heads]
        if not loaded.keys().isdisjoint(tied):
            yield from tied


def _experts(
    source: Source, experts: Mapping[str, Mapping[int, set[str]]], layout: Layout | None
) -> Iterator[str]:
    """Each expert of a layer has the same tensors, and the config says how many there are."""
    pairs = [set(rule.members) for rule in layout.renames if rule.members[1:]] if layout else []
    for start, each in experts.items():
        parts = set().union(*each.values())
        # The gate's matrix and the up matrix make one stack, so either needs the other.
        stored = {part.removesuffix(".weight") for part in parts}
        if not any(pair <= stored for pair in pairs):
            parts |= {f"{member}.weight" for pair in pairs if pair & stored for member in pair}
        stated = source.count(*_EXPERT_COUNTS) if layout and not structure.tower_of(start) else 0
        for number in range(max(max(each) + 1, min(stated or 0, 10**5))):
            yield from (
                f"{start}{number}.{part}" for part in sorted(parts - each.get(number, set()))
            )


def _layers(source: Source) -> Iterator[str]:
    """For a model whose class is not known, the first of the config's layers that has no tensor."""
    names = (structure.unwrapped(name) for name in source.tensors)
    stored = {name.split(".")[1] for name in names if template(name).startswith("layers.#.")}
    count = min(source.count("num_hidden_layers") or 0, len(stored) + 1) if stored else 0
    yield from [f"layers.{number}" for number in range(count) if str(number) not in stored][:1]
