"""Tiny configurations of diffusers' classes.

A setting is shrunk by its name: every width is 32, with two heads, four channels and two blocks.
`OWN` has what those rules get wrong.
"""

import inspect
import re
from typing import Any

import diffusers
import torch

WIDTH, CHANNELS = 32, 4

# The first pattern that matches the whole name of a setting gives its value.
_NUMBERS = {
    r"(.*_)?(head_dim|dim_head)|d_kv|rotary_dim": 16,
    r"(?!num_pdd).*heads": 2,
    r"(audio_|cond_)?(in|out|io|latent)_(channels?|dim)|(in|out)_(visual|audio)_dim": CHANNELS,
    r"(num_|n_?|mmdit_).*(layers|blocks)|(dit_)?depth": 2,
    r".*groups": 4,
    r"layers_per_block": 1,
    r"sample_(size|height|width)": 8,
    r".*(_dim\d?|_dims|hidden_size|intermediate_size|vocab_size|codebook_size|_channels)": WIDTH,
    r"dim|d_model|d_ff|multiple_of|dim_cond|cross_attention_dim_t5": WIDTH,
}
# These are often None by default, although the class needs them.
_NEEDED = {"in_channels": CHANNELS, "patch_size": 2, "cross_attention_dim": WIDTH}
_ROPE = re.compile(r"(rope_)?axes_dims?(_rope)?|rope_dim(_list)?")
_ROPE_SPLITS = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}  # of a head's 16 dimensions

_UNET = {"block_out_channels": (32, 32), "attention_head_dim": 2}
_UNET_2D = _UNET | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}
_UNET_3D = _UNET | {
    "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
    "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
}
_XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": WIDTH + 6 * 8,
    "use_linear_projection": True,
}
_WAN_IMAGE = {"image_dim": WIDTH, "added_kv_proj_dim": WIDTH}
_COGVIDEO = {"sample_frames": 5, "max_text_seq_length": 8}
_LTX2 = {"audio_cross_attention_dim": WIDTH}

OWN: dict[str, dict[str, Any]] = {
    "AceStepTransformer1DModel": {"in_channels": 3 * WIDTH},
    "AllegroTransformer3DModel": {"sample_frames": 2},
    "AnyFlowFARTransformer3DModel": {"chunk_partition": (1, 1)},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (1,)},
    "ChromaTransformer2DModel": {"approximator_layers": 1},
    "ChronoEditTransformer3DModel": _WAN_IMAGE,
    "CogVideoXTransformer3DModel": _COGVIDEO,
    "CogView4Transformer2DModel": {"rope_axes_dim": (32, 32)},
    "ConsisIDTransformer3DModel": _COGVIDEO,
    "Cosmos3OmniTransformer": {"patch_latent_dim": 16, "rope_axes_dim": (4, 2, 2)},
    "CosmosTransformer3DModel": {"max_size": (4, 16, 16), "concat_padding_mask": False},
    "DreamLiteUNetModel": {"block_out_channels": (32, 32, 32), "attention_head_dim": 2},
    "EasyAnimateTransformer3DModel": {"out_channels": CHANNELS},
    "FluxTransformer2DModel": {"guidance_embeds": True},
    "HiDreamImageTransformer2DModel": {
        "caption_channels": [WIDTH, WIDTH],
        "llama_layers": [0, 1, 0, 1],
        "axes_dims_rope": (8, 4, 4),
        "max_resolution": (8, 8),
    },
    "HunyuanDiT2DModel": {"text_len": 8, "text_len_t5": 8, "num_layers": 4},
    "HunyuanImageTransformer2DModel": {"text_embed_2_dim": WIDTH},
    "HunyuanVideoFramepackTransformer3DModel": {
        "has_image_proj": True,
        "has_clean_x_embedder": True,
    },
    "I2VGenXLUNet": _UNET_3D,
    "Ideogram4Transformer2DModel": {"mrope_section": (4, 2, 2)},
    "Kandinsky3UNet": {"block_out_channels": (32, 64, 64, 64), "layers_per_block": 2},
    "KandinskyS2VTransformer3DModel": {"audio_inject_layers": (0,)},
    "Kandinsky6SRTransformer3DModel": {"tile_sizes": ((128, 128),)},
    "LTX2VideoTransformer3DModel": _LTX2,
    "LatteTransformer3DModel": {
        "caption_channels": WIDTH,
        "norm_type": "ada_norm_single",
        "video_length": 2,
        "out_channels": CHANNELS,
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 2},
    "MiniMaxH3ImageTransformer2DModel": {"rope_freq_dim": 2},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 2},
    "MochiTransformer3DModel": {"max_sequence_length": 8},
    "MotionAdapter": {"block_out_channels": (32, 32)},
    "NucleusMoEImageTransformer2DModel": {
        "num_experts": 2,
        "num_layers": 5,
        "capacity_factors": 1.0,
        "moe_intermediate_dim": 128,
        "use_grouped_mm": False,
        "attention_head_dim": 64,
        "axes_dims_rope": (16, 24, 24),
    },
    "OmniGenTransformer2DModel": {
        "pad_token_id": 0,
        "rope_scaling": {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8},
    },
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "PixArtTransformer2DModel": {"caption_channels": WIDTH},
    "PriorTransformer": {"num_embeddings": 8},
    "QwenImageTransformer2DModel": {"in_channels": 16},
    "RFD4ProteinaTransformer": {
        "tri_mult_c": 8,
        "nlayers": 3,
        "feats_seq": ("xt_bb_ca", "xt_local_latents"),
        "feats_cond_seq": ("time_emb_bb_ca",),
        "feats_pair_repr": ("xt_bb_ca_pair_dists",),
    },
    "SD3Transformer2DModel": {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
    "SanaWMLTX2RefinerTransformer3DModel": _LTX2,
    "SanaWMTransformer3DModel": {"softmax_every_n": 2, "chunk_plucker_post_attn_blocks": 2},
    "StableCascadeUNet": {
        "block_out_channels": (32, 32),
        "num_attention_heads": (2, 2),
        "down_num_layers_per_block": (1, 1),
        "up_num_layers_per_block": (1, 1),
        "clip_text_in_channels": WIDTH,
        "clip_image_in_channels": WIDTH,
    },
    "Transformer2DModel": {"patch_size": None},
    "UNet1DModel": {
        "down_block_types": ("DownBlock1DNoSkip", "AttnDownBlock1D"),
        "up_block_types": ("AttnUpBlock1D", "UpBlock1DNoSkip"),
        "block_out_channels": (32, 32),
        "extra_in_channels": 64,
    },
    "UNet2DConditionModel": _UNET_2D | _XL,
    "UNet2DModel": {
        "block_out_channels": (32, 32),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet3DConditionModel": _UNET_3D,
    "UNetMotionModel": _XL
    | {
        "block_out_channels": (32, 32),
        "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"),
        "up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion"),
    },
    "UNetSpatioTemporalConditionModel": {
        "block_out_channels": (32, 32),
        "num_attention_heads": 2,
        "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        "projection_class_embeddings_input_dim": 3 * WIDTH,
    },
    "UVit2DModel": {"in_channels": WIDTH, "micro_cond_embed_dim": 5 * WIDTH},
    "WanAnimate2Transformer3DModel": {"in_dim": 8, "text_len": 8},
    "WanAnimateTransformer3DModel": _WAN_IMAGE
    | {
        "in_channels": 12,
        "motion_encoder_size": 16,
        "motion_encoder_channel_sizes": {"4": 16, "8": 16, "16": 16},
        "motion_dim": 4,
        "inject_face_latents_blocks": 2,
    },
    "WanTransformer3DModel": _WAN_IMAGE,
    "WanVACETransformer3DModel": {"vace_layers": [0, 1]},
}

# Further configurations of classes whose kinds of block are a setting.
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "UNet2DConditionModel": [
        {  # as in DeepFloyd IF and Kandinsky 2
            "down_block_types": ("SimpleCrossAttnDownBlock2D", "ResnetDownsampleBlock2D"),
            "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
            "up_block_types": ("ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D"),
        },
        {
            "down_block_types": ("CrossAttnDownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "CrossAttnUpBlock2D"),
        },
    ],
}


def classes() -> dict[str, Any]:
    """Every model class, by its name."""
    found = {name: getattr(diffusers.models, name) for name in dir(diffusers.models)}
    return {
        name: kind
        for name, kind in sorted(found.items())
        if inspect.isclass(kind) and diffusers.ModelMixin in kind.__mro__[1:]
    }


def is_denoiser(kind: Any) -> bool:
    """Whether diffusers files a class among its transformers or its UNets."""
    return kind.__module__.split(".")[2] in ("transformers", "unets")


def defaults(kind: Any) -> dict[str, Any]:
    """Each setting that has a default."""
    settings = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in settings if each.default is not each.empty}


def config_of(kind: Any) -> dict[str, Any]:
    """The settings in which a tiny model differs from the default one."""
    config: dict[str, Any] = {}
    for name, default in defaults(kind).items():
        if default is None and name in _NEEDED:
            config[name] = _NEEDED[name]
        elif isinstance(default, tuple | list) and _ROPE.fullmatch(name):
            config[name] = _ROPE_SPLITS[len(default)]
        elif type(default) is int and default:
            sizes = (size for pattern, size in _NUMBERS.items() if re.fullmatch(pattern, name))
            config[name] = next(sizes, default)
    return config | OWN.get(kind.__name__, {})


def model_of(kind: Any, **changes: Any) -> Any:
    """A tiny model. No weight is zero, as some are by default, so that every layer counts."""
    torch.manual_seed(0)
    model = kind(**config_of(kind) | changes).eval()
    with torch.no_grad():
        for each in model.parameters():
            if each.is_floating_point():
                each.normal_(*((0, each[0].numel() ** -0.5) if each.dim() > 1 else (0.5, 0.1)))
    return model
