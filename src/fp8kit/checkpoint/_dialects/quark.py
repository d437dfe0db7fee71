"""AMD's Quark: FP8, MXFP4 and NVFP4."""

import fnmatch
from typing import Any

from fp8kit._spec.scheme import Scheme, Shape
from fp8kit.checkpoint._dialects.declaration import (
    CHANNEL,
    MX,
    NV,
    Activations,
    Declaration,
    LayerScaling,
    PackedForm,
    SchemeName,
    any_of,
    block_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._dialects.packed import BYTES
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._plan import InputRule
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = "quark"
_FORMS = (
    PackedForm(".weight", ".weight_scale", input_scale=".input_scale"),
    PackedForm(".weight", ".weight_scale", ".weight_scale_2", ".input_scale_2"),
)


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, if it is in this dialect."""
    if (settings := source.quantization).get("quant_method") != "quark":
        return None
    if object_in(settings, "export").get("weight_format") == "fake_quantized":
        raise UnknownMethodError("fp8kit does not read Quark's weight_format 'fake_quantized'")
    _require_no_rotation(settings.get("algo_config"))
    entries = names_in(settings, "exclude")
    excluded = any_of(e[3:] if e.startswith("re:") else fnmatch.translate(e) for e in entries)
    layers, classes = (object_in(settings, f"layer_{k}quant_config") for k in ("", "type_"))
    named = {pattern: _scaling(object_in(layers, pattern)) for pattern in layers}
    usual = _scaling(object_in(classes, "Linear") or object_in(settings, "global_quant_config"))
    globs = [pattern for pattern in named if "*" in pattern]

    def scaling_of(module: str) -> LayerScaling | None:
        key = next((glob for glob in globs if fnmatch.fnmatchcase(module, glob)), None)
        return None if excluded(module) else named.get(module, named.get(key or "", usual))

    for weight in (t for t in source.tensors.values() if t.element in BYTES and t.module != t.name):
        if not (scaling_of(weight.module) or excluded(weight.module)):
            every = [
                object_in(settings, "global_quant_config"),
                *layers.values(),
                *classes.values(),
            ]
            types = {
                str(x.get("dtype")) for each in _stages(every) for x in _stages(each.get("weight"))
            }
            raise UnknownMethodError(
                f"{weight.name} is in a form of Quark's that fp8kit does not read: the config has "
                f"weights in {', '.join(sorted(types))}"
            )
    return Declaration(
        "quark",
        scaling_of,
        ("weight_scale",),
        reshapes_scales=True,
        has_loader_rules=False,
        untried_loaders=("sglang",),
        packed_forms=_FORMS,
    )


def _require_no_rotation(algorithms: object) -> None:
    """Rotations that were folded into the weights do no harm. These apply as the model runs."""
    for algorithm in _stages(algorithms):
        for key in (key for key in ("online_r1_rotation", "r3", "r4") if algorithm.get(key)):
            raise UnknownMethodError(f"the weights were rotated ({key}): fp8kit cannot undo it")


def _scaling(layer: dict[str, Any]) -> LayerScaling | None:
    """None for a layer that is neither FP8 nor FP4, or whose scales must speak for themselves."""
    weight, inputs = layer.get("weight"), layer.get("input_tensors")
    activations: Activations = "none"
    if stages := _stages(inputs):
        activations = "dynamic" if stages[-1].get("is_dynamic") else "static"
    scheme = _input_scheme(stages) if stages else None
    if kind := _fp4_kind(_stages(weight)):
        return LayerScaling(NV if kind == "nvfp4" else MX, activations, kind, scheme)
    if not (isinstance(weight, dict) and str(weight.get("dtype")).startswith("fp8")):
        return None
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
    return LayerScaling(block, activations, None, scheme)


def _stages(settings: object) -> list[dict[str, Any]]:
    """A tensor is quantized in one stage, or in a list of them."""
    stages = settings if isinstance(settings, list) else [settings]
    return [stage for stage in stages if isinstance(stage, dict)]


def _fp4_kind(stages: list[dict[str, Any]]) -> SchemeName | None:
    """NVFP4 has a second stage, which quantizes the scales of the first."""
    first = stages[0] if stages else {}
    along_rows = first.get("ch_axis", -1) in (-1, 1)
    if (first.get("dtype"), first.get("qscheme")) != ("fp4", "per_group") or not along_rows:
        return None
    later = [(stage.get("dtype"), stage.get("qscheme")) for stage in stages[1:]]
    if (first.get("group_size"), first.get("scale_format"), later) == (MX[1], "e8m0", []):
        return "mxfp4"
    is_nvfp4 = (first.get("group_size"), later) == (NV[1], [("fp8_e4m3", "per_tensor")])
    return "nvfp4" if is_nvfp4 else None


def _input_scheme(stages: list[dict[str, Any]]) -> Scheme | str:
    """The scheme of a layer's `input_tensors`, or else a description of them."""
    inputs = stages[0]
    if inputs.get("is_dynamic") and (kind := _fp4_kind(stages)):
        return InputRule.beside(Scheme.of(kind)).scheme
    dtype, how, size = (inputs.get(key) for key in ("dtype", "qscheme", "group_size"))
    format = {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2"}.get(str(dtype))
    if format and len(stages) == 1:
        if how == "per_tensor":
            return Scheme(format)
        if inputs.get("is_dynamic") and how == "per_channel":
            return Scheme(format, (-1,))
        if inputs.get("is_dynamic") and how == "per_group" and type(size) is int and size > 0:
            is_mx = inputs.get("scale_format") == "e8m0"
            return Scheme(format, (size,), scale_format="e8m0fnu" if is_mx else "float32")
    return f"inputs that fp8kit cannot quantize ({dtype}, {how})"
