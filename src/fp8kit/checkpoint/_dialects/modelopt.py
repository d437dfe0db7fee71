"""NVIDIA ModelOpt's FP8 and FP4 forms, alone or mixed."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fp8kit._spec.scheme import Scheme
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
# ModelOpt copies its config to this key of a file's header when it reworks the file for deployment.
_HEADER_KEY = "quantization_config"
UNRECORDED_LAYOUT = (
    "ModelOpt exported this file for deployment, which may swizzle block scales and pad weights. "
    "It does not record whether it did, so fp8kit cannot tell: use an export without those options"
)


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

_MXFP4_FP8 = LayerScaling(MX, "static", "mxfp4", Scheme())
# No server's code for these was read or run.
_UNTRIED = {
    "W4A16_MXFP4": LayerScaling(MX, "none", "mxfp4"),
    "W4A8_MXFP4_FP8": _MXFP4_FP8,
    "W4A8_NVFP4_FP8": LayerScaling(NV, "static", "nvfp4", Scheme()),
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
    **_UNTRIED,
}
PACKED = PackedForm(".weight", ".weight_scale", ".weight_scale_2", ".input_scale")
STACKED = PackedForm(
    "", "_weight_scale", "_weight_scale_2", "_input_scale", weight="", has_stacks=True
)


def read(source: Source) -> Declaration | None:
    """The meaning of a `quantization_config`, or of `quantization` in `hf_quant_config.json`."""
    is_reworked = any(map(declaring_keys, source.shards.values()))
    if is_reworked and any(name.endswith(PACKED.tensor_scale) for name in source.tensors):
        raise UnknownMethodError(UNRECORDED_LAYOUT)
    settings = source.quantization
    if not str(settings.get("quant_method") or "modelopt").startswith("modelopt"):
        return None
    if "quant_algo" not in settings:
        if not (
            own := source.folder and folders.read_object(source.folder / folders.MODELOPT_CONFIG)
        ):
            return None
        settings = own | object_in(own, "quantization")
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
        scaling = None if module in exact or excluded(module) else scalings.get(name, usual)
        # These inputs have a scale only if the model was calibrated, which its weights do not need.
        if scaling == _MXFP4_FP8 and module + PACKED.input_scale not in source.tensors:
            return _MXFP4_FP8._replace(activations="dynamic")
        return scaling

    has_stacks = any(t.element in BYTES and is_stack(t) for t in source.tensors.values())
    declared = [each for each in (usual, *scalings.values()) if each]
    form = _form(settings, declared)
    is_untried = has_stacks or form != PACKED or any(each in _UNTRIED.values() for each in declared)
    return Declaration(
        "modelopt",
        scaling_of,
        ("weight_scale",),
        by_exception=not is_mixed,
        skip_parts=tuple(patterns),
        reshapes_scales=True,
        untried_loaders=SERVERS if is_untried else (),
        packed_forms=(PACKED, STACKED) if form == PACKED else (form,),
        extras=fields_without_scales(source, settings),
    )


def declaring_keys(metadata: Mapping[str, str]) -> list[str]:
    """The key of a file's metadata that holds ModelOpt's config, if it has one."""
    return [_HEADER_KEY] if '"quant_algo"' in metadata.get(_HEADER_KEY, "") else []


def is_named_by(source: Source) -> bool:
    """Whether the config or a file's header says that ModelOpt wrote the checkpoint."""
    return "quant_algo" in source.quantization or any(map(declaring_keys, source.shards.values()))


def require_nvfp4_blocks(settings: Mapping[str, Any]) -> None:
    """Raise if a config gives NVFP4 blocks of another size."""
    if (size := settings.get("group_size")) not in (None, NV[1]):
        raise UnknownMethodError(f"fp8kit knows no NVFP4 with the group_size {size!r}")


def _form(settings: Mapping[str, Any], declared: list[LayerScaling]) -> PackedForm:
    """The layout of NVFP4, after the switches that SGLang's diffusion models add to the config."""
    if settings.get(key := "checkpoint_uses_comfy_quantization"):
        raise UnknownMethodError(f"fp8kit does not read ModelOpt's configs with {key}")
    if (layout := settings.get("checkpoint_weight_scale_layout")) not in (
        None,
        "linear",
        "swizzled",
    ):
        raise UnknownMethodError(f"fp8kit does not read ModelOpt's scales in the layout {layout!r}")
    swaps = settings.get("swap_weight_nibbles", settings.get("checkpoint_uses_packed_qkv"))
    form = PACKED._replace(high_first=bool(swaps), swizzled=layout == "swizzled")
    if form != PACKED and any(scaling.block == MX for scaling in declared):
        raise UnknownMethodError(
            "fp8kit does not read MX layers under a swapped or swizzled layout"
        )
    return form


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
    if scaling.packed == "nvfp4":
        groups = object_in(settings, "config_groups")
        for each in (settings, *(object_in(object_in(groups, g), "weights") for g in groups)):
            require_nvfp4_blocks(each)
    return scaling
