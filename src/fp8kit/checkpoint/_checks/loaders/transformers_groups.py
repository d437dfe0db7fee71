"""The modules besides Linear layers to which transformers applies a config group's weights."""

from collections import defaultdict
from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import REWRITE_CONFIG, Loader
from fp8kit.checkpoint._dialects.groups import EMBEDDING
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.layout import Layout
from fp8kit.checkpoint._results import Finding

# compressed-tensors takes a module for an attention with a cache if it has one of these.
_OF_THE_CACHE = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def review(parsed: ParsedCheckpoint, layout: Layout, loader: Loader) -> Iterator[Finding]:
    """Targets that reach a wide embedding, or a whole attention."""
    if not (groups := parsed.declaration.groups):
        return
    for name, tensor in parsed.plain.items():
        place = layout.place(name) if len(tensor.shape) == 2 else None
        for module in place.modules if place and place.kind == "embedding" else ():
            if groups.in_transformers(module, EMBEDDING):
                cause = f"expects a scale for the embedding {module}, which a target matches"
                yield loader.fault(name, "not-on-skip-list", cause, REWRITE_CONFIG)
    for module, children in _attentions(parsed, layout).items():
        if groups.singling_out(module, children):
            cause = f"raises on a target that names the attention {module}, and not its layers"
            yield loader.fault("config.json", "wrong-group", cause, REWRITE_CONFIG)
            break
    for target in parsed.declaration.targets:
        if target.isidentifier() and "Attention" in target:
            cause = f"transformers raises if the target {target} is the class of an attention"
            yield loader.doubt("config.json", cause, REWRITE_CONFIG)


def _attentions(parsed: ParsedCheckpoint, layout: Layout) -> dict[str, set[str]]:
    """Each attention of the language model, with the modules in it that have weights."""
    children = defaultdict(set)
    for name, tensor in parsed.weights.items():
        if not (structure.tower_of(tensor.module) or structure.experts_of(tensor.module)):
            norms = (each.removesuffix(".weight") for each in layout.loaded_as(name))
            for module in structure.modules_in(layout, tensor) or norms:
                children[module.rpartition(".")[0]].add(module)
    return {
        parent: modules
        for parent, modules in children.items()
        if any(f"{parent}.{leaf}" in modules for leaf in _OF_THE_CACHE)
    }
