"""Apple's MLX, in its three floating-point modes. Integer layers among them are seen as wide."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._dialects.declaration import (
    MX,
    NV,
    Declaration,
    LayerScaling,
    PackedForm,
)
from fp8kit.checkpoint._files import FileTensor, RawArray, Source, numbers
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
_OF_AFFINE = ("scales", "biases")
_BY_WORDS_IN_A_BLOCK = {2.0: "nvfp4", 4.0: "mxfp4", 8.0: "mxfp8"}
# The models whose tensors mlx-lm leaves as transformers has them, but for stacking experts. To add
# one, convert a tiny model with mlx-lm, and compare its logits there and in transformers.
_UNCHANGED = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe", "granite", "llama"),
    *("mistral", "mixtral", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("seed_oss", "smollm3", "stablelm", "starcoder2"),
)
# In these models, mlx-lm adds 1 to the gains of norms, or multiplies constants into weights.
_ALTERED = ("falcon_h1", "qwen3_5", "qwen3_next", "step3p")
# What Mixtral and its like call an expert's matrices.
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def read(source: Source) -> Declaration | None:
    """The meaning of a config without a `quant_method`, beside codes in 32-bit words."""
    settings = (source.config or {}).get(_KEY) or source.quantization
    if not (isinstance(settings, dict) and "bits" in settings and "quant_method" not in settings):
        return None
    words = (t for t in source.tensors.values() if t.element == "uint32" and t.shape)
    weights = [weight for weight in words if weight.module != weight.name]
    affine = {w.name: wide for w in weights if (wide := _widened(source, settings, w))}
    scalings = {
        weight.module: _scaling(settings, weight, source.tensors.get(f"{weight.module}.scales"))
        for weight in weights
        if weight.name not in affine or len(affine) == len(weights)  # which is refused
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
    doubt = (
        f"mlx-lm rearranges or alters the tensors of some models, and fp8kit does not know that it "
        f"leaves those of {source.model_type!r} as they are"
    )
    return Declaration(
        "mlx",
        scaling_of,
        ("scales",),
        loaders=(),
        untried_loaders=("sglang",),  # which runs on MLX on a Mac
        config_keys=MODEL_CONFIG_KEYS,
        packed_forms=(_FORM,),
        views=affine,
        markers=frozenset(f"{w.module}.{end}" for w in affine.values() for end in _OF_AFFINE),
        model_doubt="" if source.model_type in _UNCHANGED else doubt,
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


def _widened(source: Source, settings: Mapping[str, Any], weight: FileTensor) -> FileTensor | None:
    """A matrix in the mode "affine", in float32. Its own entry must say how it is packed."""
    own = settings.get(weight.module)
    scales, biases = (source.tensors.get(f"{weight.module}.{end}") for end in _OF_AFFINE)
    if not (isinstance(own, dict) and own.get("mode", "affine") == "affine" and scales and biases):
        return None
    bits, group = own.get("bits"), own.get("group_size")
    if not (type(bits) is type(group) is int and 0 < bits <= 8 and len(scales.shape) == 2):
        return None
    rows, columns = scales.shape[0], scales.shape[1] * group
    fits = weight.shape == (rows, columns * bits / 32) and biases.shape == scales.shape
    if not (fits and weight.size and scales.element in FLOATS and biases.element in FLOATS):
        return None
    view = _Affine(weight, scales, biases, bits, 4 * columns)
    return FileTensor(
        weight.name, "float32", (rows, columns), rows * view.width, weight.path, view=view
    )


@dataclass(frozen=True)
class _Affine:
    """The bytes of `scale * code + bias`. Unsigned codes fill each row from the lowest bit up."""

    codes: FileTensor
    scales: FileTensor
    biases: FileTensor
    bits: int
    width: int

    def rows(self, first: int, count: int) -> RawArray:
        words, groups = self.codes.shape[1], self.scales.shape[1]
        stream = np.unpackbits(
            self.codes.read(first * words, count * words).view(np.uint8), bitorder="little"
        )
        codes = np.packbits(stream.reshape(count, groups, -1, self.bits), -1, bitorder="little")
        scales, biases = (
            numbers.floats(x.read(first * groups, count * groups), x.element)
            .reshape(count, -1, 1)
            .copy()
            for x in (self.scales, self.biases)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            values: RawArray = (scales * codes[..., 0] + biases).view(np.uint8)
        return values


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
