"""The tensors that a model needs and its files lack. Loaders would fill them at random."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import (
    Architecture,
    architecture_of,
    inventories_of,
    is_spare,
    surveyed_architecture,
    unplaced,
)
from fp8kit.checkpoint._model.layout import Layout, template

# A layer's module of experts, an expert's number, and the tensor's name within the expert.
_OF_AN_EXPERT = re.compile(r"(.*\bexperts\.(?:expert_)?)(\d{1,5})\.(.*)")
_ROUTER = re.compile(r"(.*\.)(?:gate|router)[._]weight")
_OF_A_LAYER = re.compile(r"(.*?\.)(\d{1,9})\.(.*)")
# Tensors that published models go without, as only training or another task uses them.
_OPTIONAL = re.compile(r"(^|\.)(masked_spec_embed|mask_token)$|^pooler\.")
_ENOUGH_ALIKE = 5  # layers, to show what a layer should have
_MOST_EXPERTS = 10**5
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
    routers = (found for name in axes if (found := _ROUTER.fullmatch(name)))
    routed = {found[1]: tensors[found[0]].shape[0] for found in routers if axes[found[0]] == 2}

    known = surveyed_architecture(source) or architecture_of(source)
    if known and not source.in_mistrals_form and _can_be_judged(source, known):
        layouts = _possible_classes(source, known)
        lacking = min((_lacking(source, layout, axes) for layout in layouts), key=len)
        lacking += _experts(source, experts, routed, known.own)
    else:
        lacking = [*source.absent, *_layers(source), *_experts(source, experts, routed, None)]
    return lacking or list(_unlike_the_other_layers(axes))


def may_be_absent(source: Source, name: str) -> bool:
    """Whether a tensor that transformers misses may be one that the model is meant to lack."""
    known = architecture_of(source)
    if not known or "auto_map" in (source.config or {}) or _OPTIONAL.search(name):
        return True
    return any(not layout.loaded_as(name) for layout in _possible_classes(source, known)[1:])


def _lacking(source: Source, layout: Layout, axes: Mapping[str, int]) -> list[str]:
    """What a class lacks: first the tensors that the index lists, by their stored names."""
    loaded = {
        each: count
        for name, count in axes.items()
        for each in layout.loaded_as(name) or _unknown(layout, name)
    }
    filled = {*loaded, *_tied_to(source, layout, loaded)}
    lacking = layout.inventory.lacking(loaded, source.config or {}, inventories_of)
    listed = (name for name in source.absent if not layout.ignores(name))
    return [
        *(n for n in listed if set(layout.loaded_as(n)) - filled or _OF_AN_EXPERT.fullmatch(n)),
        *(name for name in lacking if name not in filled),
    ]


def _can_be_judged(source: Source, known: Architecture) -> bool:
    """Whether its names are transformers' own. Code that comes with a model may have others."""
    if "auto_map" not in (source.config or {}):
        return not known.own.approximate
    return all(is_spare(source, name) for name in unplaced(source, known.own))


def _possible_classes(source: Source, known: Architecture) -> tuple[Layout, ...]:
    """The config's class; and its base model, which is all that sentence-transformers saves."""
    own = known.own
    is_bare = not any(name.startswith(f"{own.prefix}.") for name in source.tensors)
    has_head = any(f"{head}.weight" in source.tensors for head in own.heads)
    is_unused = source.sentence_model or (is_bare and not own.generates)
    return (
        known.layouts if source.class_name != own.name or (is_unused and not has_head) else (own,)
    )


def _unknown(layout: Layout, name: str) -> list[str]:
    """Where a tensor of a module that the survey did not see would go."""
    return [] if layout.ignores(name) else list(layout.spellings(layout.renamed(name)))


def _tied_to(source: Source, layout: Layout, loaded: Mapping[str, int]) -> Iterator[str]:
    """The tensors that get their values from one that is stored."""
    stated = source.setting("tie_word_embeddings"), (source.config or {}).get("tie_word_embeddings")
    ties_head = layout.inventory.ties_head if stated == (None, None) else any(stated)
    ties_head |= isinstance(source.setting("decoder"), dict)  # which has a config of its own
    for group in layout.inventory.ties:
        tied = [n for n in group if ties_head or n.removesuffix(".weight") not in layout.heads]
        if not loaded.keys().isdisjoint(tied):
            yield from tied


def _experts(
    source: Source,
    experts: Mapping[str, Mapping[int, set[str]]],
    routed: Mapping[str, int],
    layout: Layout | None,
) -> Iterator[str]:
    """Each expert of a layer has the same tensors, and the config says how many there are.

    `routed` has the rows of each layer's router, which show if that layer has fewer.
    """
    pairs = [set(rule.members) for rule in layout.renames if rule.members[1:]] if layout else []
    for start, each in experts.items():
        parts = set().union(*each.values())
        # The gate's matrix and the up matrix make one stack, so either needs the other.
        stored = {part.removesuffix(".weight") for part in parts}
        if not any(pair <= stored for pair in pairs):
            parts |= {f"{member}.weight" for pair in pairs if pair & stored for member in pair}
        stated = source.count(*_EXPERT_COUNTS) if layout and not structure.tower_of(start) else 0
        stated = min(stated or 0, routed.get(start.rpartition("experts.")[0], _MOST_EXPERTS))
        for number in range(max(max(each) + 1, stated)):
            yield from (
                f"{start}{number}.{part}" for part in sorted(parts - each.get(number, set()))
            )


def _layers(source: Source) -> Iterator[str]:
    """For a model whose class is not known, the first of the config's layers that has no tensor."""
    names = (structure.unwrapped(name) for name in source.tensors)
    stored = {name.split(".")[1] for name in names if template(name).startswith("layers.#.")}
    count = min(source.count("num_hidden_layers") or 0, len(stored) + 1) if stored else 0
    yield from [f"layers.{number}" for number in range(count) if str(number) not in stored][:1]


def _unlike_the_other_layers(axes: Mapping[str, int]) -> Iterator[str]:
    """The matrices of a layer that alone lacks some of what most have. This needs no class.

    The first and the last layer are often special, and so are passed over.
    """
    runs: dict[str, dict[int, set[str]]] = {}
    for name, count in axes.items():
        if count > 1 and (found := _OF_A_LAYER.fullmatch(name)):
            runs.setdefault(found[1], {}).setdefault(int(found[2]), set()).add(found[3])
    for start, layers in runs.items():
        forms = Counter(map(frozenset, layers.values()))
        usual, count = forms.most_common(1)[0]
        for number in sorted(layers)[1:-1] if count >= _ENOUGH_ALIKE else ():
            if layers[number] < usual and forms[frozenset(layers[number])] == 1:
                yield from (f"{start}{number}.{part}" for part in sorted(usual - layers[number]))
