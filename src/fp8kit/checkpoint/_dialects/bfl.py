"""Black Forest Labs' single files, as diffusers reads them. Only their tensors tell them apart.

A layer is FP8 with a float32 scale for each row, or NVFP4 in ModelOpt's layout.
"""

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.declaration import CHANNEL, NV, Declaration, LayerScaling
from fp8kit.checkpoint._dialects.modelopt import PACKED
from fp8kit.checkpoint._dialects.support import InDiffusers, Support
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import diffusers

_E4M3 = Format.of("e4m3fn")

SUPPORT = {
    "bfl": Support(
        diffusers=InDiffusers(
            dict.fromkeys(("channel", "nvfp4"), ("weight_scale",)),
            needs_call="from_single_file(..., quantization_config=BFLQuantizationConfig())",
        )
    )
}


def read(source: Source) -> Declaration | None:
    """None unless the file declares nothing, and each of its scaled layers has one of the forms."""
    if source.quantization or source.model_type or len(source.shards) > 1:
        return None
    scales = (name for name in source.tensors if name.endswith(PACKED.scale))
    scalings = {m: _scaling(source, m) for m in (n.removesuffix(PACKED.scale) for n in scales)}
    if not (scalings and all(scalings.values())):
        return None
    return Declaration(
        "bfl",
        scalings.get,
        ("weight_scale",),
        loaders=(diffusers.LIBRARY,),
        reshapes_scales=True,
        packed_forms=(PACKED,),
    )


def _scaling(source: Source, module: str) -> LayerScaling | None:
    ends = PACKED.codes, PACKED.scale, PACKED.tensor_scale, PACKED.input_scale
    weight, scale, whole, inputs = (source.tensors.get(module + end) for end in ends)
    if not (weight and scale and len(weight.shape) == 2):
        return None
    (rows, width), form = weight.shape, (weight.element, scale.element, scale.shape)
    if form == (_E4M3, "float32", (rows,)) and not whole:
        return LayerScaling(CHANNEL, "dynamic")
    if form == ("uint8", _E4M3, (rows, width // 8)) and whole and inputs:
        return LayerScaling(NV, "static", "nvfp4")
    return None
