"""Intel's AutoRound, where it stores NVFP4, MXFP4 and MXFP8 in the layout of compressed-tensors."""

from collections.abc import Mapping
from typing import Any

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.compressed_tensors import PACKED
from fp8kit.checkpoint._dialects.declaration import (
    MX,
    NV,
    Activations,
    Declaration,
    LayerScaling,
    SchemeName,
    object_in,
)
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = r"auto[-_]?round"
_WIDE_BITS = 16


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`. AutoRound leaves out `act_bits` if it is 16."""
    if (settings := source.quantization).get("quant_method") != "auto-round":
        return None
    if not (_kind(settings) and settings.get("packing_format") == "auto_round:llm_compressor"):
        return None
    exceptions = object_in(settings, "extra_config")
    layers = [settings, *(settings | object_in(exceptions, name) for name in exceptions)]
    is_nvfp4 = _kind(settings) == "nvfp4"
    has_wide_inputs = settings.get("act_bits", _WIDE_BITS) == _WIDE_BITS
    for layer in (layer for layer in layers if layer.get("bits") != _WIDE_BITS):
        kind, act_bits = _kind(layer), _WIDE_BITS if has_wide_inputs else layer.get("bits")
        if (
            not kind
            or (kind == "nvfp4") != is_nvfp4
            or layer.get("act_bits", _WIDE_BITS) != act_bits
        ):
            found = {key: layer.get(key) for key in ("data_type", "bits", "group_size", "act_bits")}
            raise UnknownMethodError(f"fp8kit knows no form of AutoRound with {found}")
    activations: Activations = "none" if has_wide_inputs else "dynamic"

    def scaling_of(module: str) -> LayerScaling | None:
        if module + PACKED.codes in source.tensors:
            if not is_nvfp4:
                return LayerScaling(MX, activations, "mxfp4")
            is_static = not has_wide_inputs and module + PACKED.input_scale in source.tensors
            return LayerScaling(NV, "static" if is_static else activations, "nvfp4")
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


def _kind(layer: Mapping[str, Any]) -> SchemeName | None:
    """The scheme of the weights that some settings describe, if fp8kit reads it."""
    data_type, sizes = str(layer.get("data_type")), (layer.get("bits"), layer.get("group_size"))
    if data_type.startswith("mx_fp") and sizes in ((4, MX[1]), (8, MX[1])):
        return "mxfp4" if sizes[0] == 4 else "mxfp8"
    return "nvfp4" if data_type in ("nv_fp", "nv_fp4") and sizes == (4, NV[1]) else None
