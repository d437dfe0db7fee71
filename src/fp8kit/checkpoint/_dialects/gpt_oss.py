"""gpt-oss, whose stacked experts are MXFP4: as on the Hub, and in OpenAI's own layout."""

import re

from fp8kit.checkpoint._dialects.declaration import MX, Declaration, LayerScaling, PackedForm
from fp8kit.checkpoint._files import Source

# Each block's 16 bytes have an axis of their own. transformers holds the transposes, [E, K, N].
_FORMS = (
    PackedForm("_blocks", "_scales", weight="", byte_axes=2, transposed=True),
    PackedForm(".blocks", ".scales", weight="", byte_axes=2),
)
_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$|\.mlp[12]_weight$")


def read(source: Source) -> Declaration | None:
    """OpenAI's own layout has no quantization config, and goes by its names."""
    is_own = not source.quantization and "block.0.mlp.mlp1_weight.blocks" in source.tensors
    if source.quantization.get("quant_method") != "mxfp4" and not is_own:
        return None
    scaling = LayerScaling(MX, "none", "mxfp4")
    return Declaration(
        "gpt-oss",
        lambda module: scaling if _EXPERTS.search(module) else None,
        ("scales",),
        has_loader_rules=False,
        packed_forms=_FORMS,
    )
