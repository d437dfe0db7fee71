"""Tiny, randomly initialised models of nearly any transformers class, and inputs for them.

A class's default configuration is shrunk by rules on the names of its fields. Nearly every model is
256 wide with two heads of 128, so sizes that must agree between a model's parts still do, rotary
sections still fit, and matrices divide into blocks of 128x128.
"""

import copy
import dataclasses
import inspect
import re

import torch
import transformers

from support.tiny_classes import CANNOT_GENERATE, OVERRIDES

WIDTH, VOCABULARY, MOST_PARAMETERS = 256, 384, 12_000_000

# The first pattern that matches the whole name of a positive integer field gives its value.
SIZES = {
    r"(decoder_|src_|tgt_|unpadded_|entity_|shape_|pronunciation_)?vocab_size(_per.*)?": VOCABULARY,
    r"kv_lora_rank|qk_(nope|rope)_head_dim|mamba_(d_head|head_?dim)": 64,
    r"mamba_(n|num)_heads": 8,  # times 64, this is twice the width
    r"(.*_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels": 128,
    r".*(intermediate|ffn|_ff|feed_forward|expert|moe|mlp)_?(hidden_)?(size|dim)(_mlp)?": 128,
    r"d_ff|dff|dim_ff|d_inner|n_inner|.*lora_rank|hc_lowrank|hidden_size_per_layer_input": 128,
    r"(.*_)?(hidden_(size|dim)|embed(ding)?_(dim|size))|d_model|n_embd|dim|emb_dim": WIDTH,
    r"(projection|project|output|word_embed_proj|adapter_out|vision_output)_dim": WIDTH,
    r"projector_(in|out)put_dim|lru_width|(pooler_output|prediction_head|projection)_size": WIDTH,
    r"(.*_)?(attention|key_value|kv|key|value|n|num)_heads|n_head|num_query_groups": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|o_groups|split_ngram_parts|hc_sinkhorn_iters": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size|mamba_dt_rank|time_step_rank": 16,
    r"max_(.*coder_|target_)?position(s|_embeddings)|n_positions|n_ctx|max_seq_len": 512,
    r"ngram_vocab_size_base|codebook_size|num_embeddings|position_embedding_size": 128,
    r"(.*coder|num_(.*coder|spatial|temporal)|conf_num_hidden|.*coder_num_hidden)_layers": 1,
    r"resampler_depth|num_blocks": 1,
}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth", "layers")
# Fields that list the numbers of the layers of some kind.
LAYER_NUMBERS = r"(mlp_only|moe|cross_attention|rope_scaling)_layers|full_attn_idxs|.*_indexes"


def build(name):
    """The same bfloat16 model at every call, in evaluation mode."""
    kind = getattr(transformers, name)
    config = kind.config_class(**settings(kind.config_class(), OVERRIDES.get(name, {})))
    with torch.device("meta"):  # a size that no rule shrank must not fill the memory
        sizes = {n: p.numel() for n, p in kind(copy.deepcopy(config)).named_parameters()}
    if (total := sum(sizes.values())) > MOST_PARAMETERS:
        raise ValueError(f"{total:,} parameters, most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.any():  # zeros would hide a lost scale
                weight.normal_(std=0.02)
    return model.to(torch.bfloat16).eval()


def settings(default, overrides, *, tower=False):
    """The arguments for a small configuration like `default`. A tower gets a single layer."""
    names = [field.name for field in dataclasses.fields(default) if field.init]
    stored = {name: default.attribute_map.get(name, name) for name in names}
    values = {name: vars(default)[key] for name, key in stored.items() if key in vars(default)}
    small = {name: _shrunk(name, value) for name, value in values.items()}
    small |= _fewer_layers(values, 1 if tower else 2)
    if values.get("qk_rope_head_dim"):  # latent attention, whose rotary part is `head_dim`
        small |= {"head_dim": 64} if values.get("head_dim") == values["qk_rope_head_dim"] else {}
    if values.get("is_encoder_decoder") and values.get("decoder_start_token_id") is None:
        small["decoder_start_token_id"] = 0
    small |= overrides
    for name, part in values.items():
        if isinstance(part, transformers.PreTrainedConfig):
            is_tower = bool(re.search("vis|audio|image|video|speech", name))
            own = settings(part, overrides.get(name, {}), tower=is_tower)
            small[name] = type(part)(**own)
    return {name: value for name, value in small.items() if value is not ...}


def _shrunk(name, value):
    if isinstance(value, list | tuple):
        if name in ("depths", "depth"):
            return [1] * len(value)
        if name == "conv_dim":
            return [32] * len(value)
        if re.search("token_ids?$|suppress_tokens|intermediate_size", name):
            return [_shrunk(name.replace("suppress_tokens", "token_id"), item) for item in value]
    if name in ("out_features", "out_indices", "stage_names"):
        return ...  # left out, so that the configuration derives it from the new depth
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(ids?|index)$|(pad|bos|eos|unk|mask)_index", name):
        return value if value < VOCABULARY else 128 + value % 251
    return next((size for rule, size in SIZES.items() if re.fullmatch(rule, name)), value)


def _fewer_layers(values, least):
    """The fields that change when only the first layer of each kind is kept."""
    depths = [name for name in DEPTHS if type(values.get(name)) is int]
    lists = {name: v for name, v in values.items() if isinstance(v, list | tuple)}
    if not depths:
        return {}
    depth = values[depths[0]]
    numbers = {name: v for name, v in lists.items() if re.fullmatch(LAYER_NUMBERS, name)}
    each = {name: v for name, v in lists.items() if len(v) == depth > 3 and name not in numbers}
    kinds = [v for v in each.values() if isinstance(v[0], str) or len(set(map(str, v))) == 2]
    if least > 1:
        kinds += [[layer in v for layer in range(depth)] for v in numbers.values()]
    kept = {0} | {kind.index(item) for kind in kinds for item in kind}
    if len(kept) < least:
        kept.add(min(1, depth - 1))
    kept = sorted(kept)
    small = dict.fromkeys(depths, len(kept))
    small |= {name: [_shrunk(name, v[layer]) for layer in kept] for name, v in each.items()}
    for name, v in numbers.items():
        small[name] = [new for new, old in enumerate(kept) if old in v] or [0][: len(v)]
    return small


def image(model):
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", None) or 64
    size = size if isinstance(size, list | tuple) else (size, size)
    shape = 1, getattr(config, "num_channels", 3), *size
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)


def inputs(model):
    """Arguments for the model's forward. A multimodal model that can do without gets text alone."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(3, 19)[None]
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    given = {}
    main = model.main_input_name
    if "input_ids" in accepted:
        given["input_ids"] = tokens
        if "return_loss" in accepted or config.model_type == "blip":  # as CLIP does
            given["pixel_values"] = image(model)
    elif main == "pixel_values":
        given[main] = image(model)
    elif main == "input_values":
        spectrogram = hasattr(config, "num_mel_bins")
        given[main] = (
            noise(1, config.max_length, config.num_mel_bins) if spectrogram else noise(1, 4000)
        )
    elif config.model_type == "whisper":
        given[main] = noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        encoder = getattr(config, "encoder_config", config)
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        given[main] = noise(1, 64, next(getattr(encoder, n) for n in names if hasattr(encoder, n)))
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        given["decoder_input_ids"] = tokens
    return given


def generates(kind):
    """Whether the class has a `generate` that works on the unquantized tiny model."""
    return kind.can_generate() and kind.__name__ not in CANNOT_GENERATE
