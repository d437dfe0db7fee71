"""AMD's Quark."""

import fnmatch
from typing import Any

from fp8kit.checkpoint._dialects.declaration import (
    CHANNEL,
    Activations,
    Declaration,
    LayerScaling,
    any_of,
    block_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._files import Source

CARD_TAGS = "quark"


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, if it is in this dialect."""
    if (settings := source.quantization).get("quant_method") != "quark":
        return None
    entries = names_in(settings, "exclude")
    excluded = any_of(e[3:] if e.startswith("re:") else fnmatch.translate(e) for e in entries)
    layers, classes = (object_in(settings, f"layer_{k}quant_config") for k in ("", "type_"))
    named = {pattern: _scaling(object_in(layers, pattern)) for pattern in layers}
    usual = _scaling(object_in(classes, "Linear") or object_in(settings, "global_quant_config"))
    globs = [pattern for pattern in named if "*" in pattern]

    def scaling_of(module: str) -> LayerScaling | None:
        key = next((glob for glob in globs if fnmatch.fnmatchcase(module, glob)), None)
        return None if excluded(module) else named.get(module, named.get(key or "", usual))

    return Declaration(
        "quark", scaling_of, ("weight_scale",), reshapes_scales=True, has_loader_rules=False
    )


def _scaling(layer: dict[str, Any]) -> LayerScaling | None:
    """None for a layer that is not FP8, or whose scales must speak for themselves."""
    weight, inputs = layer.get("weight"), layer.get("input_tensors")
    if not (isinstance(weight, dict) and str(weight.get("dtype")).startswith("fp8")):
        return None
    activations: Activations = "none"
    if isinstance(inputs, dict):
        activations = "dynamic" if inputs.get("is_dynamic") else "static"
    match weight.get("qscheme"):
        case "per_tensor":
            return LayerScaling(None, activations)
        case "per_channel":
            return LayerScaling(
                (-1, 1) if weight.get("ch_axis") in (1, -1) else CHANNEL, activations
            )
        case "per_group":
            return LayerScaling(block_of([1, weight.get("group_size")]), activations)
        case "per_block":
            return LayerScaling(block_of(weight.get("block_size")), activations)
    return None
