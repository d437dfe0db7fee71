"""What ComfyUI loads.

The version that was run, 0.3.64 (commit a125cd8), predates per-layer markers: it ignores them and
returns NaN. It was given the same codes and scales in the old form. How later versions treat
markers is from their source: comfy/utils.py at 018855e, ops.py at 0271a46 and sd.py at 021eb96.
So a file with such markers is at best unverified.
"""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model.comfyui import Model, model_of
from fp8kit.checkpoint._results import Finding, faults_in

_TRY_IT = "Load it in ComfyUI, and compare its outputs with the original model's"


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    source, findings = parsed.source, list[Finding]()
    for name, layer in parsed.layers.items():
        if problems := list(LOADER.dialect_problems(parsed, layer)):
            findings += (LOADER.fault(name, *problem) for problem in problems)
        else:
            findings += _review_layer(name, layer, model_of(source, name))
    yield from findings
    if not faults_in(findings) and any(map(_has_own_marker, parsed.layers.values())):
        cause = "comfyui's code for per-layer markers was only read, and never run"
        yield LOADER.doubt(source.path.name, cause, _TRY_IT)
    # With no scale to lose, it is enough that ComfyUI knows the model.
    if not (parsed.layers or any(model_of(source, name).scales for name in source.tensors)):
        yield LOADER.doubt(source.path.name, "comfyui is not known to recognise it", _TRY_IT)


def _has_own_marker(layer: Layer) -> bool:
    """The old form, which has one marker for a whole model, calls its scales `scale_weight`."""
    return layer.scale_name != "scale_weight"


def _review_layer(name: str, layer: Layer, model: Model) -> Iterator[Finding]:
    if model.scales == "ignored":
        cause = f"ignores the scales of a {model.name}, and so returns garbage"
        remedy = f"Keep the {model.name} wide, as `fp8kit quantize` does by default"
        yield LOADER.fault(name, "scale-ignored", cause, remedy)
        return
    if model.scales == "left behind":
        cause = (
            f"renames the weights of a {model.name} that has diffusers' names, "
            "and leaves their scales behind"
        )
        remedy = (
            "Quantize the model's single-file release, which has ComfyUI's names. If there is "
            "none, load the original in ComfyUI, save it with the ModelSave node, and quantize that"
        )
        yield LOADER.fault(name, "diffusers-names", cause, remedy)
        return
    if model.scales is None or len(layer.weight.shape) != 2:
        cause = f"comfyui is not known to recognise this {model.name} and apply this scale"
        yield LOADER.doubt(name, cause, _TRY_IT)
    if layer.activations == "unscaled" and not model.wide_inputs:
        cause = (
            "casts its input to FP8 at scale 1 on a GPU that has FP8, "
            "which clips large values and loses small ones"
        )
        remedy = "Run `fp8kit convert --dialect comfyui`, which leaves such inputs unquantized"
        yield LOADER.warning(name, "unscaled-activations", cause, remedy)


LOADER: Loader = Loader(
    "comfyui",
    "commit 021eb96, read from its source; 0.3.64, too old for markers, was run on the old form",
    _review,
    "Run `fp8kit convert --dialect comfyui` if there is one scale to a tensor, and otherwise "
    "`fp8kit dequantize` and then `fp8kit quantize --dialect comfyui`",
    formats=("float8_e4m3fn", "float8_e5m2"),
)
