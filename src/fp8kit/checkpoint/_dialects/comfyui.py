"""ComfyUI's single files, in the old form and the new."""

import json
from typing import Any

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._dialects.declaration import (
    NV,
    Activations,
    Declaration,
    LayerScaling,
    PackedForm,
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

LOADERS = ("comfyui",)
UNSCALED_LOADERS = LOADERS
SUPPORT = {
    "comfyui": Support(
        comfyui=InLoader({"tensor": ("weight_scale", "scale_weight"), "nvfp4": ("weight_scale",)})
    )
}
METADATA_KEY = "_quantization_metadata"
_MARKER = ".comfy_quant"
_LARGEST_MARKER = 1 << 16
_WEIGHTS_ONLY = "full_precision_matrix_mult"
_NVFP4 = "nvfp4"
# ModelOpt's names, with neither of its layouts.
_PACKED = PackedForm(
    ".weight", ".weight_scale", ".weight_scale_2", ".input_scale", high_first=True, swizzled=True
)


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
            layers |= {module: object_in(listed, module) for module in listed}
    _require_readable(layers)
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
        if layers[module].get("format") == _NVFP4:  # its input's scale is measured if it is absent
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


def _require_readable(layers: dict[str, dict[str, Any]]) -> None:
    """A marker without a format is damaged. One with another format may be sound."""
    formats = {module: layers[module].get("format") for module in sorted(layers)}
    for module, name in formats.items():
        if not isinstance(name, str):
            raise CheckpointError(f"ComfyUI's marker for {module} must name a format: {name!r}")
    for module, name in formats.items():
        if name not in (*WRITER.formats, _NVFP4):
            known = f"{', '.join(WRITER.formats)} and {_NVFP4}"
            error = UnknownMethodError(
                f"{module} is in ComfyUI's format {name!r}; fp8kit reads its {known}"
            )
            error.loaders = LOADERS
            raise error


def _has_input_scale(source: Source, module: str) -> bool:
    """In the old form a scale of 1 only fills the place, and ComfyUI discards it."""
    if old := source.tensors.get(f"{module}.scale_input"):
        is_number = old.size == 1 and old.element in FLOATS
        return not (is_number and floats(old.read(), old.element).item() == 1)
    return f"{module}.input_scale" in source.tensors


class _ComfyUi(Writer):
    """The new form, with marker tensors: unlike metadata, they survive a change of prefix."""

    name = "comfyui"
    kinds = ("tensor", "nvfp4")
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
        return "static" if wanted == "static" else "none"

    def parts(self, layer: LayerPlan) -> LayerParts:
        weight, scheme, kind = layer.weight, layer.scheme, kind_of(layer.scheme)
        options = {} if layer.inputs else {_WEIGHTS_ONLY: True}
        text = json.dumps(
            {"format": _NVFP4 if kind == "nvfp4" else scheme.format.name, **options}
        ).encode()
        marker = planned(weight.module + _MARKER, "uint8", (len(text),), text)
        return super().parts(layer)._replace(markers=(marker,))


WRITER = _ComfyUi()
