"""Models on which compressed-tensors' stand-in for the attention cache fails."""

from collections.abc import Iterator

from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.layout import Layout

# It stands in for the cache of each attention module that has one of these layers.
_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def causes(parsed: ParsedCheckpoint, own: Layout) -> Iterator[str]:
    """Why transformers cannot round this checkpoint's cache, if its config asks for that."""
    if not parsed.source.quantization.get("kv_cache_scheme"):
        return
    if _heads_differ_by_layer(parsed.source):
        yield "raises on a kv_cache_scheme if the layers' heads differ in size or number"
    parents = {tensor.module.rpartition(".")[0] for tensor in parsed.source.tensors.values()}
    for stored, attention in _rounded_modules(parsed, own):
        if f"{stored}.indexer" in parents:
            yield f"hands {stored}.indexer a stand-in for the cache, on which it raises"
        if f"{attention}.k_scale" not in own.spellings(own.renamed(f"{stored}.k_scale")):
            yield f"does not find {attention}.k_scale, and rounds keys by a random scale"


def _rounded_modules(parsed: ParsedCheckpoint, own: Layout) -> Iterator[tuple[str, str]]:
    """The modules that have cache scales and get a stand-in, as named in files and in memory."""
    scaled = {name.rpartition(".")[0] for name in parsed.keys_and_values}
    for tensor in [*parsed.plain.values(), *(layer.weight for layer in parsed.layers.values())]:
        if (stored := tensor.module.rpartition(".")[0]) in scaled:
            for module in structure.modules_in(own, tensor):
                attention, _, layer = module.rpartition(".")
                if layer in _PROJECTIONS:
                    yield stored, attention


def _heads_differ_by_layer(source: Source) -> bool:
    """Older configs say so by a size for the layers with global attention."""
    layers = source.setting("per_layer_config")
    changes = layers.values() if isinstance(layers, dict) else ()
    return source.count("global_head_dim") not in (None, source.count("head_dim")) or any(
        isinstance(change, dict) and change.keys() & {"head_dim", "num_key_value_heads"}
        for change in changes
    )
