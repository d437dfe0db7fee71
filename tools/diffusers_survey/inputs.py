"""Arguments with which to call the tiny models. Most follow from their names."""

import inspect
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from diffusers_survey.tiny import CHANNELS, WIDTH

TOKENS = 8  # of text


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def _ids(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.long)


TEXT, POOLED, MASK = _random(1, TOKENS, WIDTH), _random(1, WIDTH), torch.ones(1, TOKENS).bool()
TIME, SIZE = torch.ones(1).bfloat16(), torch.full((1, 2), 8.0).bfloat16()
IMAGE, VIDEO = _random(1, CHANNELS, 8, 8), _random(1, CHANNELS, 2, 8, 8)
PATCHES, SOUND = _random(1, 16, CHANNELS), _random(1, CHANNELS, 16)
_FRAMES_FIRST = VIDEO.transpose(1, 2)
_GRID = [torch.arange(2), torch.arange(4), torch.arange(4)]  # of a video's patches

_USUAL: dict[str, Any] = {
    **dict.fromkeys(("timestep", "timesteps", "r_timestep", "timestep_ratio"), TIME),
    **dict.fromkeys(("encoder_hidden_states", "audio_encoder_hidden_states"), TEXT),
    **dict.fromkeys(("original_size", "target_size", "crop_coords"), SIZE),
    **dict.fromkeys(("pooled_projections", "pooled_embeds", "pooled_text_emb"), POOLED),
    "img_ids": torch.zeros(16, 3),
    "txt_ids": torch.zeros(TOKENS, 3),
}
_MASKED = {"encoder_attention_mask": MASK}
_PACKED = {"hidden_states": PATCHES}
_SECOND_TEXT = {"encoder_hidden_states_2": TEXT, "encoder_attention_mask_2": MASK}
_WITH_IMAGE = {"encoder_hidden_states_image": TEXT, "encoder_hidden_states": _random(1, 512, WIDTH)}
_XL = {"added_cond_kwargs": {"text_embeds": POOLED, "time_ids": _random(1, 6)}}
_LTX = {**_PACKED, **_MASKED, "num_frames": 1, "height": 4, "width": 4}
_CHANNELS_LAST = {"hidden_states": VIDEO.permute(0, 2, 3, 4, 1)}
_CONDITIONED = {"hidden_states": _random(1, 2, 8, 8, 2 * CHANNELS + 1)}
_KANDINSKY = {**_CHANNELS_LAST, "visual_rope_pos": _GRID, "text_rope_pos": torch.arange(TOKENS)}
_MINIMAX = {
    "hidden_states": _random(1, 4, 4 * CHANNELS),
    "text_indices": torch.arange(TOKENS),
    **dict.fromkeys(("timestep_indices", "token_tags"), _ids(TOKENS + 4)),
    "position_ids": torch.zeros(TOKENS + 4, 3),
}

OWN: dict[str, dict[str, Any]] = {
    "AceStepTransformer1DModel": {
        "hidden_states": TEXT,
        "timestep_r": TIME,
        "context_latents": _random(1, TOKENS, 2 * WIDTH),
    },
    "AnyFlowFARTransformer3DModel": {
        "hidden_states": _FRAMES_FIRST,
        **dict.fromkeys(("timestep", "r_timestep"), TIME.expand(1, 2)),
        "chunk_partition": [1, 1],
    },
    "AnyFlowTransformer3DModel": {
        "hidden_states": _FRAMES_FIRST,
        **dict.fromkeys(("timestep", "r_timestep"), TIME.expand(1, 2)),
    },
    "BriaFibo2Transformer2DModel": {"encoder_hidden_states": _random(1, 2, TOKENS, WIDTH)},
    "BriaFiboTransformer2DModel": {**_PACKED, "text_encoder_layers": [TEXT] * 4},
    "BriaTransformer2DModel": _PACKED,
    "ChromaTransformer2DModel": _PACKED,
    "ChronoEditTransformer3DModel": _WITH_IMAGE,
    "CogVideoXTransformer3DModel": {"hidden_states": _FRAMES_FIRST},
    "ConsisIDTransformer3DModel": {"hidden_states": _FRAMES_FIRST},
    "Cosmos3OmniTransformer": {
        **dict.fromkeys(("input_ids", "text_indexes"), torch.arange(TOKENS)),
        "position_ids": _ids(3, TOKENS + 32),
        "und_len": TOKENS,
        "sequence_length": TOKENS + 32,
        "vision_tokens": [VIDEO],
        "vision_token_shapes": [(2, 4, 4)],
        "vision_sequence_indexes": TOKENS + torch.arange(32),
        "vision_mse_loss_indexes": TOKENS + torch.arange(32),
        "vision_timesteps": torch.ones(32),
        "vision_noisy_frame_indexes": [torch.arange(2)],
    },
    "DiTTransformer2DModel": {"class_labels": _ids(1)},
    "ErnieImageTransformer2DModel": {"text_bth": TEXT, "text_lens": torch.tensor([TOKENS])},
    "Flux2Transformer2DModel": {
        **_PACKED,
        "img_ids": torch.zeros(16, 4),
        "txt_ids": torch.zeros(TOKENS, 4),
        "guidance": TIME,
    },
    "Flux3Transformer2DModel": {
        **_PACKED,
        "img_ids": torch.zeros(16, 4),
        "txt_ids": torch.zeros(TOKENS, 4),
    },
    "FluxTransformer2DModel": {**_PACKED, "guidance": TIME},
    "GlmImageTransformer2DModel": {
        "prior_token_id": _ids(1, 16),
        "prior_token_drop": _ids(1, 16).bool(),
    },
    "HiDreamImageTransformer2DModel": {
        "encoder_hidden_states_t5": TEXT,
        "encoder_hidden_states_llama3": _random(2, 1, TOKENS, WIDTH),
        "img_ids": None,
    },
    "HunyuanDiT2DModel": {
        **dict.fromkeys(("text_embedding_mask", "text_embedding_mask_t5"), MASK),
        "encoder_hidden_states_t5": TEXT,
        "image_meta_size": _random(1, 6),
        "style": _ids(1),
    },
    "HunyuanImageTransformer2DModel": {**_MASKED, **_SECOND_TEXT},
    "HunyuanVideo15Transformer3DModel": {**_MASKED, **_SECOND_TEXT, "image_embeds": TEXT},
    "HunyuanVideoFramepackTransformer3DModel": {
        **_MASKED,
        "guidance": TIME,
        "image_embeds": TEXT,
        "indices_latents": torch.arange(2),
        **dict.fromkeys(("latents_clean", "latents_history_2x", "latents_history_4x"), VIDEO),
        **{f"indices_latents_{x}": torch.arange(2) for x in ("clean", "history_2x", "history_4x")},
    },
    "HunyuanVideoTransformer3DModel": {**_MASKED, "guidance": TIME},
    "I2VGenXLUNet": {
        **dict.fromkeys(("sample", "image_latents"), VIDEO),
        "fps": TIME,
        "image_embeddings": POOLED,
    },
    "Ideogram4Transformer2DModel": {
        "hidden_states": _random(1, TOKENS, CHANNELS),
        "position_ids": _ids(1, TOKENS, 3),
        "segment_ids": _ids(1, TOKENS),
        "indicator": torch.tensor([[3] * 4 + [2] * 4]),
    },
    "JoyImageEditPlusTransformer3DModel": {
        "hidden_states": _random(1, 16, CHANNELS, 1, 2, 2),
        "shape_list": [[(1, 4, 4)]],
    },
    "Kandinsky3UNet": {**_MASKED, "sample": _random(1, CHANNELS, 16, 16)},
    "Kandinsky5Transformer3DModel": _KANDINSKY,
    "Kandinsky6SRTransformer3DModel": _CONDITIONED,
    "Kandinsky6Transformer3DModel": {**_CONDITIONED, "audio_hidden_states": PATCHES},
    "KandinskyS2VTransformer3DModel": {
        **_KANDINSKY,
        "audio_hidden_states": _random(1, 4, CHANNELS),
        "audio_rope_pos": torch.tensor([0, 0, 1, 1]),
        "reference_hidden_states": _random(1, 1, 8, 8, CHANNELS),
        "reference_rope_pos": [torch.arange(1), *_GRID[1:]],
        "memory_hidden_states": [_random(1, n, 8, 8, CHANNELS) for n in (4, 2, 1)],
        "memory_rope_pos": [[torch.arange(size) for size in (1, n, n)] for n in (1, 2, 4)],
    },
    "Krea2Transformer2DModel": {
        **_PACKED,
        "encoder_hidden_states": _random(1, TOKENS, 2, WIDTH),
        "position_ids": torch.zeros(TOKENS + 16, 3),
    },
    "LTX2VideoTransformer3DModel": {**_LTX, "audio_hidden_states": PATCHES, "audio_num_frames": 16},
    "LTXVideoTransformer3DModel": _LTX,
    "LongCatAudioDiTTransformer": {**_PACKED, **_MASKED},
    "LongCatImageTransformer2DModel": _PACKED,
    "Lumina2Transformer2DModel": _MASKED,
    "LuminaNextDiT2DModel": {
        "encoder_mask": MASK,
        "image_rotary_emb": torch.ones(8, 8, 8, dtype=torch.complex64),
        "cross_attention_kwargs": {},
    },
    "MiniMaxH3ImageTransformer2DModel": {
        **_MINIMAX,
        "image_indices": TOKENS + torch.arange(4),
        "pdd_step_index": 0,
    },
    "MiniMaxH3Transformer3DModel": {
        **_MINIMAX,
        "hidden_states": _random(1, 2, 4 * CHANNELS),
        "audio_hidden_states": _random(1, 2, CHANNELS),
        "video_indices": TOKENS + torch.arange(2),
        "audio_indices": TOKENS + 2 + torch.arange(2),
    },
    "MiniMaxMusic3RVQDepthDecoder": {"inputs_embeds": TEXT},
    "MiniMaxMusic3Transformer1DModel": {
        "hidden_states": SOUND,
        "encoder_hidden_states": _random(1, 16, WIDTH),
    },
    "MochiTransformer3DModel": _MASKED,
    "NucleusMoEImageTransformer2DModel": {**_PACKED, "img_shapes": [(1, 4, 4)]},
    "OmniGenTransformer2DModel": {
        "input_ids": _ids(1, TOKENS),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": torch.ones(1, TOKENS + 17, TOKENS + 17),
        "position_ids": torch.arange(TOKENS + 17)[None],
    },
    "OvisImageTransformer2DModel": _PACKED,
    "PriorTransformer": dict.fromkeys(("hidden_states", "proj_embedding"), POOLED),
    "QwenImage21Transformer2DModel": {
        **_PACKED,
        "img_shapes": [[(1, 4, 4)]],
        "img_mask": torch.tensor([[False] * TOKENS + [True] * 4]),
    },
    "QwenImageTransformer2DModel": {
        "hidden_states": _random(1, 16, 16),
        "img_shapes": [(1, 4, 4)],
    },
    "RFD4ProteinaTransformer": {
        "bb_ca": _random(1, TOKENS, 3),
        "local_latents": _random(1, TOKENS, CHANNELS),
        **dict.fromkeys(("bb_ca_time", "local_latents_time"), TIME),
        "padding_mask": MASK,
        "conditioning": {"is_in_context_conditioning": ~MASK, "supports_local_latent": MASK},
    },
    "SanaWMLTX2RefinerTransformer3DModel": {
        **_PACKED,
        "timestep": TIME.expand(1, 16),
        "video_rotary_emb": (_random(1, 16, WIDTH),) * 2,
    },
    "SanaWMTransformer3DModel": {
        **_MASKED,
        "encoder_hidden_states": TEXT[None],
        "timestep": TIME.expand(1, 1, 2),
    },
    "StableAudio3DiTModel": {"hidden_states": SOUND, "global_hidden_states": POOLED},
    "StableAudioDiTModel": {"hidden_states": SOUND, "global_hidden_states": POOLED[None]},
    "StableCascadeUNet": {"clip_text_pooled": POOLED[None], "clip_text": TEXT, "clip_img": POOLED},
    "T5FilmDecoder": {
        "encodings_and_masks": [(TEXT, MASK.bfloat16())],
        "decoder_input_tokens": TEXT,
        "decoder_noise_time": TIME,
    },
    "TransformerTemporalModel": {"hidden_states": IMAGE, "encoder_hidden_states": None},
    "UNet1DModel": {"sample": SOUND},
    "UNet2DConditionModel": _XL,
    "UNet3DConditionModel": {"sample": VIDEO},
    "UNetMotionModel": {**_XL, "sample": VIDEO, "encoder_hidden_states": TEXT.expand(2, -1, -1)},
    "UNetSpatioTemporalConditionModel": {"sample": _FRAMES_FIRST, "added_time_ids": _random(1, 3)},
    "UVit2DModel": {"input_ids": _ids(1, 4, 4), "micro_conds": _random(1, 5)},
    "WanAnimate2Transformer3DModel": {
        **dict.fromkeys(("hidden_states", "condition_latents"), VIDEO),
        "encoder_hidden_states_image": _random(1, 257, 1280),
        "kv_cache": WanAnimate2KVCache(2),
        "kv_cache_mode": "extract",
        "seq_len": 32,
        "offset_grid_sizes": torch.tensor([[2, 4, 4]]),
    },
    "WanAnimateTransformer3DModel": {
        **_WITH_IMAGE,
        "hidden_states": _random(1, 12, 3, 8, 8),
        "pose_hidden_states": VIDEO,
        "face_pixel_values": _random(1, 3, 5, 16, 16),
    },
    "WanTransformer3DModel": _WITH_IMAGE,
    "WanVACETransformer3DModel": {"control_hidden_states": _random(1, WIDTH, 2, 8, 8)},
    "ZImageTransformer2DModel": {"x": [VIDEO[0, :, :1]], "t": TIME, "cap_feats": [TEXT[0]]},
}


def inputs_of(kind: Any) -> dict[str, Any]:
    """The keywords of a call to a tiny bfloat16 model."""
    latents = VIDEO if "3D" in kind.__name__ else IMAGE
    usual = _USUAL | {"hidden_states": latents, "sample": latents}
    names = inspect.signature(kind.forward).parameters
    return {name: usual[name] for name in names if name in usual} | OWN.get(kind.__name__, {})


def outputs_of(model: Any) -> torch.Tensor:
    """All that a call returns, as one vector."""
    torch.manual_seed(0)
    with torch.no_grad():
        found = torch.utils._pytree.tree_leaves(model(**inputs_of(type(model))))
    return torch.cat([each.float().flatten() for each in found if torch.is_tensor(each)])
