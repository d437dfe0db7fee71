"""NVIDIA ModelOpt's four FP8 forms."""

import fnmatch
from typing import Any

from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    CHANNEL,
    MX,
    Declaration,
    Form,
    any_of,
    names_in,
)
from fp8kit.checkpoint._results import CheckpointError

_FORMS = {
    "FP8": Form(None, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Form(CHANNEL, "dynamic"),
    "FP8_PB_WO": Form(BLOCK, "none"),
    "MXFP8": Form(MX, "dynamic"),
}


def read(settings: dict[str, Any]) -> Declaration:
    """The meaning of a `quantization_config`, or of `quantization` in `hf_quant_config.json`."""
    algorithm = str(settings.get("quant_algo"))
    if (form := _FORMS.get(algorithm.upper())) is None:
        raise CheckpointError(
            f"ModelOpt's quant_algo {algorithm} is not one of its FP8 forms: {', '.join(_FORMS)}"
        )
    patterns = names_in(settings, "exclude_modules") + names_in(settings, "ignore")
    excluded = any_of(map(fnmatch.translate, patterns))
    return Declaration(
        "modelopt",
        lambda module: None if excluded(module) else form,
        ("weight_scale",),
        by_exception=True,
    )
