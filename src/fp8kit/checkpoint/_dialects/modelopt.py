"""NVIDIA ModelOpt's four FP8 forms."""

import fnmatch

from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    CHANNEL,
    MX,
    Declaration,
    LayerScaling,
    any_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._files import Source, folders
from fp8kit.checkpoint._results import UnknownMethodError

_ALGORITHMS = {
    "FP8": LayerScaling(None, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScaling(CHANNEL, "dynamic"),
    "FP8_PB_WO": LayerScaling(BLOCK, "none"),
    "MXFP8": LayerScaling(MX, "dynamic"),
}


def read(source: Source) -> Declaration | None:
    """The meaning of a `quantization_config`, or of `quantization` in `hf_quant_config.json`."""
    if (settings := source.quantization).get("quant_method") not in ("modelopt", None):
        return None
    if "quant_algo" not in settings:
        if not (
            own := source.folder and folders.read_object(source.folder / folders.MODELOPT_CONFIG)
        ):
            return None
        settings = object_in(own, "quantization")
    algorithm = str(settings.get("quant_algo"))
    if (scaling := _ALGORITHMS.get(algorithm.upper())) is None:
        raise UnknownMethodError(
            f"ModelOpt's quant_algo {algorithm} is not one of its FP8 forms: "
            + ", ".join(_ALGORITHMS)
        )
    patterns = names_in(settings, "exclude_modules") + names_in(settings, "ignore")
    excluded = any_of(map(fnmatch.translate, patterns))
    return Declaration(
        "modelopt",
        lambda module: None if excluded(module) else scaling,
        ("weight_scale",),
        by_exception=True,
        skip_parts=tuple(patterns),
        reshapes_scales=True,
    )
