"""Intel's AutoRound, where it stores MXFP4 and MXFP8 in the layout of compressed-tensors."""

import re

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.compressed_tensors import PACKED
from fp8kit.checkpoint._dialects.declaration import (
    MX,
    Activations,
    Declaration,
    LayerScaling,
    object_in,
)
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = r"auto[-_]?round"
_WIDE_BITS = 16


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, as SGLang takes it."""
    if (settings := source.quantization).get("quant_method") != "auto-round":
        return None
    is_mx = str(settings.get("data_type")).startswith("mx_fp")
    if not (is_mx and settings.get("packing_format") == "auto_round:llm_compressor"):
        return None
    for key, value in settings.items():
        if value and re.search("rotation|hadamard|transform", key):
            raise UnknownMethodError(f"the weights were rotated ({key}): fp8kit cannot undo it")
    exceptions = object_in(settings, "extra_config")
    layers = [settings, *(settings | object_in(exceptions, name) for name in exceptions)]
    quantized = [layer for layer in layers if layer.get("bits") != _WIDE_BITS]
    has_wide_inputs = settings.get("act_bits") == _WIDE_BITS
    for layer in quantized:
        bits, usual = layer.get("bits"), _WIDE_BITS if has_wide_inputs else layer.get("bits")
        found = bits, layer.get("group_size"), layer.get("act_bits", bits)
        if found not in ((4, MX[1], usual), (8, MX[1], usual)):
            raise UnknownMethodError(
                f"fp8kit knows no form of AutoRound with the bits, group_size and act_bits {found}"
            )
    activations: Activations = "none" if has_wide_inputs else "dynamic"

    def scaling_of(module: str) -> LayerScaling | None:
        if module + PACKED.codes in source.tensors:
            return LayerScaling(MX, activations, "mxfp4")
        weight = source.tensors.get(f"{module}.weight")
        is_fp8 = weight is not None and isinstance(weight.element, Format)
        return LayerScaling(MX, activations) if is_fp8 else None

    return Declaration(
        "auto-round",
        scaling_of,
        ("weight_scale",),
        has_loader_rules=False,
        untried_loaders=("sglang",),
        packed_forms=(PACKED,),
    )
