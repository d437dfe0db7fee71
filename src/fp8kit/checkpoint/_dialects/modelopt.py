"""NVIDIA ModelOpt's FP8 and FP4 forms, alone or mixed."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Any

from fp8kit.checkpoint._dialects.cache_scales import fields_without_scales
from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    CHANNEL,
    MX,
    NV,
    SERVERS,
    Declaration,
    LayerScaling,
    PackedForm,
    any_of,
    block_of,
    names_in,
    object_in,
)
from fp8kit.checkpoint._dialects.packed import BYTES
from fp8kit.checkpoint._dialects.stacks import is_stack
from fp8kit.checkpoint._dialects.support import FP8_KINDS, InLlamaCpp, InSglang, InVllm, Support
from fp8kit.checkpoint._files import Source, folders
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = r"model ?opt(imizer)?"


def _untried_in_llama_cpp(source: Source) -> Iterator[str]:
    settings = source.quantization
    algorithms = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"
    if settings.get("quant_method") != "modelopt" or "quant_algo" not in settings:
        yield "a config.json that does not name both ModelOpt and its quant_algo"
    elif settings["quant_algo"] not in algorithms:
        yield f"the quant_algo {settings['quant_algo']}"


_SERVED = dict.fromkeys((*FP8_KINDS, "nvfp4"), ("weight_scale",))
SUPPORT = {
    "modelopt": Support(
        vllm=InVllm(_SERVED),
        sglang=InSglang(_SERVED),
        llama_cpp=InLlamaCpp(
            dict.fromkeys(("tensor", "channel", "nvfp4"), ("weight_scale",)),
            untried_kinds=("block", "mxfp8", "mxfp4"),
            untried_settings=_untried_in_llama_cpp,
        ),
    )
}

_ALGORITHMS = {
    "FP8": LayerScaling(None, "static"),
    "W8A16_FP8": LayerScaling(None, "none"),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScaling(CHANNEL, "dynamic"),
    "FP8_PB_WO": LayerScaling(BLOCK, "none"),
    "FP8_BLOCK_SCALES": LayerScaling(BLOCK, "dynamic"),
    "MXFP8": LayerScaling(MX, "dynamic"),
    "NVFP4": LayerScaling(NV, "static", "nvfp4"),
    "W4A16_NVFP4": LayerScaling(NV, "none", "nvfp4"),
    "MXFP4": LayerScaling(MX, "dynamic", "mxfp4"),
}
PACKED = PackedForm(".weight", ".weight_scale", ".weight_scale_2", ".input_scale")
STACKED = PackedForm(
    "", "_weight_scale", "_weight_scale_2", "_input_scale", weight="", has_stacks=True
)


def read(source: Source) -> Declaration | None:
    """The meaning of a `quantization_config`, or of `quantization` in `hf_quant_config.json`."""
    settings = source.quantization
    if not str(settings.get("quant_method") or "modelopt").startswith("modelopt"):
        return None
    if "quant_algo" not in settings:
        if not (
            own := source.folder and folders.read_object(source.folder / folders.MODELOPT_CONFIG)
        ):
            return None
        settings = object_in(own, "quantization")
    patterns = names_in(settings, "exclude_modules") + names_in(settings, "ignore")
    exact, excluded = (
        set(patterns),
        any_of(fnmatch.translate(p) for p in patterns if re.search(r"[*?[]", p)),
    )
    is_mixed = str(settings.get("quant_algo")).upper() == "MIXED_PRECISION"
    listed = object_in(settings, "quantized_layers") if is_mixed else {}
    scalings = {_bare(name): _scaling(object_in(listed, name)) for name in listed}
    usual = None if is_mixed else _scaling(settings)

    def scaling_of(module: str) -> LayerScaling | None:
        # A listed name may be that of a parent, such as the module of all experts.
        name = _bare(module)
        if name not in scalings and (stack := _stack_of(name)) in scalings:
            name = stack
        while name and name not in scalings:
            name = name.rpartition(".")[0]
        return None if module in exact or excluded(module) else scalings.get(name, usual)

    has_stacks = any(t.element in BYTES and is_stack(t) for t in source.tensors.values())
    return Declaration(
        "modelopt",
        scaling_of,
        ("weight_scale",),
        by_exception=not is_mixed,
        skip_parts=tuple(patterns),
        reshapes_scales=True,
        untried_loaders=SERVERS if has_stacks else (),
        packed_forms=(PACKED, STACKED),
        extras=fields_without_scales(source, settings),
    )


def _bare(module: str) -> str:
    return module.replace("language_model.model.", "model.language_model.")


def _stack_of(module: str) -> str:
    """The name of the stack that would hold an expert's matrix."""
    stack = re.sub(r"(?<=experts\.)\d+\.", "", module)
    return stack if stack == module else re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", stack)


def _scaling(settings: dict[str, Any]) -> LayerScaling:
    algorithm = str(settings.get("quant_algo"))
    if (scaling := _ALGORITHMS.get(algorithm.upper())) is None:
        raise UnknownMethodError(
            f"ModelOpt's quant_algo {algorithm} is not one that fp8kit reads: "
            + ", ".join(_ALGORITHMS)
        )
    if scaling.block == BLOCK and (side := settings.get("group_size")):
        return scaling._replace(block=block_of([side, side]))
    if scaling.packed == "nvfp4" and (size := settings.get("group_size")) not in (None, NV[1]):
        raise UnknownMethodError(f"fp8kit knows no NVFP4 with the group_size {size!r}")
    return scaling
