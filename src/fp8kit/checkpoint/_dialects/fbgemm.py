"""FBGEMM's row-wise FP8, as in Llama 3.1 405B."""

from fp8kit.checkpoint._dialects.declaration import CHANNEL, Declaration, LayerScaling
from fp8kit.checkpoint._files import Source

CARD_TAGS = r"fbgemm([-_]fp8)?"


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, if it is in this dialect."""
    if (settings := source.quantization).get("quant_method") != "fbgemm_fp8":
        return None
    return Declaration(
        "fbgemm",
        lambda module: LayerScaling(CHANNEL, "dynamic"),
        ("weight_scale",),
        stacks_are_transposed=True,
        has_loader_rules=False,
        extras={key: settings[key] for key in ("activation_scale_ub",) if key in settings},
    )
