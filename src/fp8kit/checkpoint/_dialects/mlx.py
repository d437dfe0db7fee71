"""Apple's MLX, in its three floating-point modes."""

from collections.abc import Mapping
from typing import Any

from fp8kit.checkpoint._dialects.declaration import (
    MX,
    NV,
    Declaration,
    LayerScaling,
    PackedForm,
)
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import UnknownMethodError

CARD_TAGS = "mlx"
_KEY = "quantization"  # mlx-lm reads this, and copies it to `quantization_config`
MODEL_CONFIG_KEYS = (_KEY,)

_MODES = {
    "nvfp4": LayerScaling(NV, "none", "nvfp4"),
    "mxfp4": LayerScaling(MX, "none", "mxfp4"),
    "mxfp8": LayerScaling(MX, "none", "mxfp8"),
}
_BY_WORDS_IN_A_BLOCK = {2.0: "nvfp4", 4.0: "mxfp4", 8.0: "mxfp8"}
# In these models, mlx-lm adds 1 to the gains of norms, or multiplies constants into weights.
_ALTERED = ("falcon_h1", "qwen3_5", "qwen3_next", "step3p")
# What Mixtral and its like call an expert's matrices.
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def read(source: Source) -> Declaration | None:
    """The meaning of a config without a `quant_method`, beside codes in 32-bit words."""
    settings = (source.config or {}).get(_KEY) or source.quantization
    if not (isinstance(settings, dict) and "bits" in settings and "quant_method" not in settings):
        return None
    scalings = {
        weight.module: _scaling(settings, weight, scales)
        for weight in source.tensors.values()
        if weight.element == "uint32" and weight.shape and weight.module != weight.name
        for scales in [source.tensors.get(f"{weight.module}.scales")]
    }
    if not scalings:
        return None
    if str(source.model_type).startswith(_ALTERED):
        raise UnknownMethodError(
            f"MLX alters the values of a {source.model_type}'s tensors: fp8kit cannot undo it"
        )

    def scaling_of(module: str) -> LayerScaling | None:
        return scalings.get(module) or of_experts.get(_without_expert(module))

    of_experts = {
        name: scaling
        for module, scaling in scalings.items()
        if len(source.tensors[f"{module}.weight"].shape) == 3
        for name in [_expert_names(source, module) or ".#.".join(module.rsplit(".", 1))]
    }
    return Declaration(
        "mlx",
        scaling_of,
        ("scales",),
        loaders=(),
        untried_loaders=("sglang",),  # which runs on MLX on a Mac
        config_keys=MODEL_CONFIG_KEYS,
        packed_forms=(_FORM,),
    )


def _scaling(
    settings: Mapping[str, Any], weight: FileTensor, scales: FileTensor | None
) -> LayerScaling:
    """As in mlx-lm, a layer without an entry of its own has the mode that its shapes imply."""
    own = settings.get(weight.module)
    mode = (own if isinstance(own, dict) else settings).get("mode", "affine")
    if scales and scales.size and not isinstance(own, dict):
        implied = _BY_WORDS_IN_A_BLOCK.get(weight.size / scales.size, mode)
        mode = implied if scales.element == "uint8" else "affine"
    if str(mode) not in _MODES:
        raise UnknownMethodError(
            f"{weight.module} is in MLX's mode {mode!r}; fp8kit reads its {', '.join(_MODES)}"
        )
    return _MODES[mode]


def _expert_names(source: Source, stack: str) -> str | None:
    """What transformers calls the matrices that mlx-lm has stacked, with # for the expert."""
    parent, found, leaf = stack.rpartition(".switch_mlp.")
    if found and (known := architecture_of(source)):
        for name in (f"{parent}.experts.#.{each}" for each in (leaf, _NUMBERED.get(leaf))):
            place = known.own.place(f"{name.replace('#', '0')}.weight")
            if place and place.kind == "stack":
                return name
    return None


def _without_expert(module: str) -> str:
    """The name of an expert's matrix, with # for the expert's number."""
    parts = module.split(".")
    return ".".join([*parts[:-2], "#", parts[-1]])


# Only experts may have a tensor scale, which is stored as their largest magnitude.
_FORM = PackedForm(
    ".weight",
    ".scales",
    ".global_scale",
    in_words=True,
    may_lack_tensor_scale=True,
    tensor_scale_unit=6 * 448,
    has_stacks=True,
    expert_names=_expert_names,
)
