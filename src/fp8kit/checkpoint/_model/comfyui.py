"""What ComfyUI takes a file's tensors for, and what it then does with their scales.

ComfyUI reads no configuration: it tells a model by a few tensor names, and one file may hold
several models under prefixes. `tests/checkpoint/test_comfyui_itself.py` holds this table to ComfyUI
itself, except for Z-Image, whose line is from reading ComfyUI's source.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fp8kit.checkpoint._files import Source


class Model(NamedTuple):
    """A kind of model that ComfyUI builds.

    Attributes:
        scales: They are `"applied"`; `"ignored"` by layers that have no place for one; or
            `"left behind"` when the weights are renamed. `None` if that is not known.
        telltales: Tensors that all of its files have, after any prefix.
        prefixes: Where in a file ComfyUI looks for it, if that matters to `scales`.
        layers: A pattern for the weights of which `scales` is true, if not for all.
        wide_inputs: Whether its activations stay unquantized whatever the file says.
    """

    name: str
    scales: Literal["applied", "ignored", "left behind"] | None
    telltales: tuple[str, ...]
    prefixes: tuple[str, ...] | None = None
    layers: str = ""
    wide_inputs: bool = False


def _native(name: str, *telltales: str) -> Model:
    return Model(name, "applied", telltales, ("", "model.diffusion_model."))


def _diffusers(name: str, *telltales: str, layers: str = "") -> Model:
    return Model(name, "left behind", telltales, ("", "model.diffusion_model."), layers)


def _text(name: str, telltale: str) -> Model:
    return Model(name, None, (telltale,), wide_inputs=True)


def _ignoring(name: str, *any_of: str) -> Iterator[Model]:
    return (Model(name, "ignored", (telltale,)) for telltale in any_of)


UNKNOWN = Model("model", None, ())

_T5_START = "encoder.block.0.layer.0.SelfAttention.k.weight"
_T5_END = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
_T5_XXL_ROWS = 10240
_T5_XXL = Model(
    "T5-XXL", "applied", (_T5_END,), ("", "text_encoders.t5xxl.transformer."), wide_inputs=True
)

# The first that fits wins: a ControlNet has its base model's tensors too, and a language model may
# have a vision tower that is named like CLIP's.
_MODELS = (
    *_ignoring(
        "ControlNet",
        "controlnet_blocks.0.weight",
        "controlnet_cond_embedding.conv_in.weight",
        "zero_convs.0.0.weight",
    ),
    _native(
        "FLUX",
        "double_blocks.0.img_attn.qkv.weight",
        "img_in.weight",
        "txt_in.weight",
        "time_in.in_layer.weight",
    ),
    _native("SD3", "joint_blocks.0.context_block.attn.qkv.weight", "x_embedder.proj.weight"),
    _native("Wan", "head.modulation", "blocks.0.ffn.0.weight", "patch_embedding.weight"),
    _diffusers("FLUX", "x_embedder.weight", "transformer_blocks.0.attn.add_q_proj.weight"),
    _diffusers("SD3", "pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"),
    _diffusers("AuraFlow", "joint_transformer_blocks.0.attn.add_k_proj.weight"),
    _diffusers("PixArt", "pos_embed.proj.bias", "adaln_single.emb.timestep_embedder.linear_1.bias"),
    _diffusers("Z-Image", "noise_refiner.0.attention.norm_k.weight", layers=r"attention\.to_|all_"),
    _diffusers("UNet", "conv_in.weight", "down_blocks.0.resnets.0.conv1.bias"),
    _text("language model", "model.layers.0.self_attn.k_proj.weight"),
    _T5_XXL,
    _text("original T5", "encoder.block.23.layer.1.DenseReluDense.wi.weight"),
    *_ignoring("small T5", _T5_START),
    *_ignoring(
        "CLIP text encoder",
        "text_model.encoder.layers.0.mlp.fc1.weight",
        "transformer.resblocks.0.ln_1.weight",
    ),
    *_ignoring("CLIP vision encoder", "vision_model.encoder.layers.0.layer_norm1.weight"),
    *_ignoring("VAE", "decoder.conv_in.weight", "decoder.conv_in.conv.weight"),
)


def model_of(source: Source, name: str) -> Model:
    """The model that ComfyUI puts this tensor in, or `UNKNOWN`."""
    # Outermost first, since a model's own submodule may look like another model.
    for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        prefix = name[:start]
        for model in _MODELS:
            if _is_at(source, prefix, model):
                placed = model.prefixes is None or prefix in model.prefixes
                covered = placed and re.search(model.layers, name[start:])
                return model if covered else model._replace(scales=None)
    return UNKNOWN


def _is_at(source: Source, prefix: str, model: Model) -> bool:
    if not all(prefix + telltale in source.tensors for telltale in model.telltales):
        return False
    return model is not _T5_XXL or source.tensors[prefix + _T5_END].shape[:1] == (_T5_XXL_ROWS,)
