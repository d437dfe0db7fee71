"""AMD's Quark."""

import fnmatch
from typing import Any

from fp8kit._spec.scheme import Scheme, Shape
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
    block: Shape | None
    match weight.get("qscheme"):
        case "per_tensor":
            block = None
        case "per_channel":
            block = (-1, 1) if weight.get("ch_axis") in (1, -1) else CHANNEL
        case "per_group":
            block = block_of([1, weight.get("group_size")])
        case "per_block":
            block = block_of(weight.get("block_size"))
        case _:
            return None
    scheme = _input_scheme(inputs) if isinstance(inputs, dict) else None
    return LayerScaling(block, activations, None, scheme)


def _input_scheme(inputs: dict[str, Any]) -> Scheme | str:
    """The scheme of a layer's `input_tensors`, or else a description of them."""
    dtype, how, size = (inputs.get(key) for key in ("dtype", "qscheme", "group_size"))
    if format := {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2"}.get(str(dtype)):
        if how == "per_tensor":
            return Scheme(format)
        if inputs.get("is_dynamic") and how == "per_channel":
            return Scheme(format, (-1,))
        if inputs.get("is_dynamic") and how == "per_group" and type(size) is int and size > 0:
            is_mx = inputs.get("scale_format") == "e8m0"
            return Scheme(format, (size,), scale_format="e8m0fnu" if is_mx else "float32")
    return f"inputs that fp8kit cannot quantize ({dtype}, {how})"
