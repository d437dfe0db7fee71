"""ComfyUI's single files, in the old form and the new."""

import json
import re
from collections import Counter
from typing import Any

from fp8kit._backends import packing
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects import modelopt
from fp8kit.checkpoint._dialects.declaration import (
    MX,
    NV,
    Activations,
    Declaration,
    LayerScaling,
    kind_of,
    object_in,
)
from fp8kit.checkpoint._dialects.support import InLoader, Support
from fp8kit.checkpoint._dialects.writer import LayerParts, Writer
from fp8kit.checkpoint._files import FileTensor, Source, planned
from fp8kit.checkpoint._files.folders import parse_object
from fp8kit.checkpoint._files.numbers import floats
from fp8kit.checkpoint._model.comfyui import model_of
from fp8kit.checkpoint._plan import LayerPlan
from fp8kit.checkpoint._results import CheckpointError, UnknownMethodError

_IN_BLOCKS = ("nvfp4", "mxfp8")  # the formats of markers that are also names of schemes
LOADERS = ("comfyui",)
UNSCALED_LOADERS = LOADERS
SUPPORT = {
    "comfyui": Support(
        comfyui=InLoader(
            {
                "tensor": ("weight_scale", "scale_weight"),
                **dict.fromkeys(_IN_BLOCKS, ("weight_scale",)),
            }
        )
    )
}
METADATA_KEY = "_quantization_metadata"
_MARKER = ".comfy_quant"
_LARGEST_MARKER = 1 << 16
_WEIGHTS_ONLY = "full_precision_matrix_mult"
# The fields of a marker that are read, and those that only repeat what the tensors show.
_FIELDS = ("format", _WEIGHTS_ONLY, "group_size", "orig_dtype", "orig_shape")
# ModelOpt's names, with neither of its layouts.
_PACKED = modelopt.PACKED._replace(high_first=True, swizzled=True)


def read(source: Source) -> Declaration | None:
    """What the markers say, if there are any."""
    layers: dict[str, dict[str, Any]] = {}
    markers = {name for name in source.tensors if name.endswith(_MARKER)}
    for name in markers:
        marker = source.tensors[name]
        if marker.element != "uint8" or marker.nbytes > _LARGEST_MARKER:
            raise CheckpointError(f"{name} must be at most {_LARGEST_MARKER} bytes of JSON")
        layers[name.removesuffix(_MARKER)] = parse_object(marker.read().tobytes(), name)
    for metadata in source.shards.values():
        if METADATA_KEY in metadata:
            listed = object_in(parse_object(metadata[METADATA_KEY], METADATA_KEY), "layers")
            prefix = _lacking_prefix(source, list(listed))
            layers |= {prefix + module: object_in(listed, module) for module in listed}
    _require_readable(layers)
    if modelopt.is_named_by(source) and any(x["format"] in _IN_BLOCKS for x in layers.values()):
        raise _unknown(modelopt.UNRECORDED_LAYOUT)
    old = [t for name, t in source.tensors.items() if name.rpartition(".")[2] == "scaled_fp8"]
    if not (layers or old):
        return None
    scale_names = ("weight_scale",) * bool(layers) + ("scale_weight",) * bool(old)
    for marker in old:
        prefix = marker.name.removesuffix("scaled_fp8")
        for name in source.tensors:
            if name.startswith(prefix) and name.endswith(".scale_weight"):
                layers[name.removesuffix(".scale_weight")] = {_WEIGHTS_ONLY: marker.size == 2}

    def scaling_of(module: str) -> LayerScaling | None:
        if module not in layers:
            return None
        activations: Activations = "static" if _has_input_scale(source, module) else "unscaled"
        activations = "none" if layers[module].get(_WEIGHTS_ONLY) else activations
        if layers[module].get("format") == "mxfp8":
            return LayerScaling(MX, "none" if activations == "none" else "dynamic", "mxfp8")
        if layers[module].get("format") == "nvfp4":  # its input's scale is measured if it is absent
            return LayerScaling(
                NV, "dynamic" if activations == "unscaled" else activations, "nvfp4"
            )
        return LayerScaling(None, activations)

    names = frozenset(markers | {marker.name for marker in old})
    return Declaration(
        "comfyui",
        scaling_of,
        scale_names,
        loaders=LOADERS,
        markers=names,
        allows_unscaled=True,
        packed_forms=(_PACKED,),
    )


def _lacking_prefix(source: Source, modules: list[str]) -> str:
    """What the names of quantized weights have before those in the header's list of layers.

    ComfyUI strips a prefix such as `model.diffusion_model.` from tensors, and some writers list
    layers without it. The one that fits most of the list is taken, if no other fits as many.
    """
    codes = {name for name, tensor in source.tensors.items() if tensor.element not in FLOATS}
    if not modules or any(f"{module}.weight" in codes for module in modules):
        return ""
    listed = {f"{module}.weight" for module in modules}
    cuts = ((name, dot.end()) for name in codes for dot in re.finditer(r"\.", name))
    counts = Counter(name[:cut] for name, cut in cuts if name[cut:] in listed)
    fitting = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(fitting) > 1:
        raise _unknown(
            f"{METADATA_KEY} lists layers without a prefix, which could be any of {sorted(fitting)}"
        )
    return "".join(fitting)


def _unknown(message: str) -> UnknownMethodError:
    return UnknownMethodError(message, LOADERS)


def _require_readable(layers: dict[str, dict[str, Any]]) -> None:
    """A marker without a format is damaged. One with another format may be sound."""
    formats = {module: layers[module].get("format") for module in sorted(layers)}
    for module, name in formats.items():
        if not isinstance(name, str):
            raise CheckpointError(f"ComfyUI's marker for {module} must name a format: {name!r}")
    for module, name in formats.items():
        if name not in (*WRITER.formats, *_IN_BLOCKS):
            known = ", ".join((*WRITER.formats, *_IN_BLOCKS))
            raise _unknown(f"{module} is in ComfyUI's format {name!r}; fp8kit reads its {known}")
        for key in (key for key, value in layers[module].items() if value and key not in _FIELDS):
            raise _unknown(f"ComfyUI's marker for {module} has {key!r}, which fp8kit does not read")


def _has_input_scale(source: Source, module: str) -> bool:
    """In the old form a scale of 1 only fills the place, and ComfyUI discards it."""
    if old := source.tensors.get(f"{module}.scale_input"):
        is_number = old.size == 1 and old.element in FLOATS
        return not (is_number and floats(old.read(), old.element).item() == 1)
    return f"{module}.input_scale" in source.tensors


class _ComfyUi(Writer):
    """The new form, with marker tensors: unlike metadata, they survive a change of prefix."""

    name = "comfyui"
    kinds = ("tensor", "nvfp4", "mxfp8")
    packed = _PACKED
    packed_rows = 16
    formats = ("float8_e4m3fn", "float8_e5m2")
    one_file = True
    fuses = False

    def keeps(self, source: Source, weight: FileTensor) -> str | None:
        model = model_of(source, weight.name)
        return f"ComfyUI ignores a {model.name}'s scales" if model.scales == "ignored" else None

    def activations(self, wanted: Activations, kind: str) -> Activations:
        """ComfyUI measures no scale as it runs, so a layer without one keeps its input wide."""
        return "static" if wanted == "static" and kind != "mxfp8" else "none"

    def misfit(self, weight: FileTensor, scheme: Scheme) -> str | None:
        """ComfyUI pads other shapes, and the file would then not say what the true shape is."""
        if kind_of(scheme) != "mxfp8":
            return super().misfit(weight, scheme)
        fits = len(weight.shape) == 2 and not any(size % MX[1] for size in weight.shape)
        return None if fits else f"MXFP8 needs a matrix of whole blocks of {MX[1]}x{MX[1]}"

    def parts(self, layer: LayerPlan) -> LayerParts:
        weight, scheme, kind = layer.weight, layer.scheme, kind_of(layer.scheme)
        options = {} if layer.inputs else {_WEIGHTS_ONLY: True}
        text = json.dumps(
            {"format": kind if kind in _IN_BLOCKS else scheme.format.name, **options}
        ).encode()
        marker = planned(weight.module + _MARKER, "uint8", (len(text),), text)
        parts = super().parts(layer)._replace(markers=(marker,))
        if kind == "mxfp8":
            scale = planned(parts.scale.name, "uint8", packing.swizzled_shape(parts.scale.shape))
            return parts._replace(scale=scale, packed=_PACKED)
        return parts


WRITER = _ComfyUi()
