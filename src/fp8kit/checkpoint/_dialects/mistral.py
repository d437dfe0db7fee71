"""Mistral's own form: `consolidated.safetensors`, and `quantization` in `params.json`."""

from fp8kit.checkpoint._dialects.declaration import Declaration, LayerScaling, block_of
from fp8kit.checkpoint._files import Source


def read(source: Source) -> Declaration | None:
    """The meaning of that entry, as vLLM takes it. It may also hold another dialect's config."""
    if (settings := source.quantization).get("qformat_weight") != "fp8_e4m3":
        return None
    inputs, block = settings.get("qscheme_act", "TENSOR"), None
    if settings.get("qscheme_weight") == "BLOCK":
        block = block_of([settings.get("block_size_out"), settings.get("block_size_in")])
    scaling = LayerScaling(block, "static" if inputs == "TENSOR" else "dynamic")
    return Declaration(
        "mistral", lambda module: scaling, ("qscale_weight",), ("vllm",), has_loader_rules=False
    )
