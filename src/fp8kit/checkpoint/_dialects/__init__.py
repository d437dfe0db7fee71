"""The ways in which tools record FP8 weights and their scales, one module each."""

from typing import Any, Literal

from fp8kit.checkpoint._dialects import comfyui, compressed_tensors, fp8, modelopt, own
from fp8kit.checkpoint._dialects.declaration import Declaration, Writer, object_in
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._source import Source

Dialect = Literal["compressed-tensors", "fp8", "comfyui"]

WRITERS: dict[str, Writer] = {
    "compressed-tensors": compressed_tensors.CompressedTensors(),
    "fp8": fp8.Fp8(),
    "comfyui": comfyui.ComfyUi(),
}

# Where declarations stand, in `config.json` and in a header's metadata.
CONFIG_KEYS = ("quantization_config", "compression_config")
METADATA_KEYS = (own.METADATA_KEY, comfyui.METADATA_KEY)


def declaration_of(source: Source) -> Declaration:
    """What a checkpoint says of itself. Its dialect is "none" if it says nothing."""
    if marked := own.read(source) or comfyui.read(source):
        return marked
    found = source.setting(*CONFIG_KEYS)
    settings: dict[str, Any] = object_in({CONFIG_KEYS[0]: found}, CONFIG_KEYS[0])
    match settings.get("quant_method"):
        case "compressed-tensors":
            return compressed_tensors.read(settings)
        case "fp8" | "mxfp8":
            return fp8.read(settings, source)
        case "modelopt" | None if "quant_algo" in settings:
            return modelopt.read(settings)
        case "modelopt" | None if source.modelopt:
            return modelopt.read(object_in(source.modelopt, "quantization"))
        case None if not settings:
            return Declaration("none")
        case other:
            raise CheckpointError(
                f"config.json has the quant_method {other!r}; "
                "fp8kit reads compressed-tensors, fp8, mxfp8 and modelopt"
            )
