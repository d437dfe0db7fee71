"""ComfyUI's single files, in the old form and the new."""

import json
from typing import Any

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Shape
from fp8kit.checkpoint._dialects.declaration import Activations, Declaration, Form, object_in
from fp8kit.checkpoint._folder import parse_object
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored, planned
from fp8kit.checkpoint._source import Source

METADATA_KEY = "_quantization_metadata"
_MARKER = ".comfy_quant"
_LARGEST_MARKER = 1 << 16
_WEIGHTS_ONLY = "full_precision_matrix_mult"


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
    for module, layer in sorted(layers.items()):
        if layer.get("format") not in ("float8_e4m3fn", "float8_e5m2"):
            raise CheckpointError(
                f"{module} is in ComfyUI's format {layer.get('format')!r}; "
                "fp8kit reads its float8_e4m3fn and float8_e5m2"
            )
    old = [t for name, t in source.tensors.items() if name.rpartition(".")[2] == "scaled_fp8"]
    if not (layers or old):
        return None
    scale_names = ("weight_scale",) * bool(layers) + ("scale_weight",) * bool(old)
    for marker in old:
        prefix = marker.name.removesuffix("scaled_fp8")
        for name in source.tensors:
            if name.startswith(prefix) and name.endswith(".scale_weight"):
                layers[name.removesuffix(".scale_weight")] = {_WEIGHTS_ONLY: marker.size == 2}

    def form_of(module: str) -> Form | None:
        if module not in layers:
            return None
        static = any(f"{module}.{end}" in source.tensors for end in ("input_scale", "scale_input"))
        activations: Activations = "static" if static else "dynamic"
        return Form(None, "none" if layers[module].get(_WEIGHTS_ONLY) else activations)

    names = frozenset(markers | {marker.name for marker in old})
    return Declaration("comfyui", form_of, scale_names, markers=names)


class ComfyUi:
    """The `Writer` of the new form. Marker tensors follow their layer when a prefix is stripped."""

    name = "comfyui"
    kinds: tuple[str, ...] = ("tensor",)
    input_scale_name = "input_scale"
    scalar_shape: Shape = ()

    def scale_name(self, form: Form) -> str:
        return "weight_scale"

    def scale_type(self, model: Element) -> Element:
        return "float32"

    def markers(self, module: str, format: Format, form: Form) -> list[Stored]:
        options = {_WEIGHTS_ONLY: True} if form.activations == "none" else {}
        text = json.dumps({"format": format.name, **options}).encode()
        return [planned(module + _MARKER, "uint8", (len(text),), text)]

    def config(self, form: Form, quantized: list[str], kept: list[str]) -> None:
        return None
