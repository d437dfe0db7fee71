"""How vLLM arranges a model's layers. Modules go by their names in the checkpoint."""

from fp8kit.checkpoint._files import Source

# Layers that vLLM joins along N, in its order.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {member: group for group in _FUSED for member in group}


def fused_group(source: Source, module: str) -> tuple[str, ...]:
    """The modules, this one included, that become one matrix. Some may not exist."""
    parent, dot, leaf = module.rpartition(".")
    return tuple(f"{parent}{dot}{member}" for member in _FUSED_WITH.get(leaf, (leaf,)))


def never_quantized(source: Source, module: str) -> bool:
    """Whether vLLM builds this Linear without a place for a scale."""
    return module.endswith((".eh_proj", ".indexer.weights_proj"))


def skip_names(source: Source, module: str) -> list[str]:
    """What a skip list must hold, besides the module's own name, for vLLM to leave it wide."""
    return []
