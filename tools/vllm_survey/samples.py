"""Tiny unquantized checkpoints, named and configured as the released ones are.

They are the tests' tiny transformers models, as `save_pretrained` writes them. vLLM is written
against released files, which for some architectures have other names or more settings than that.
"""

import dataclasses
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from fp8kit.checkpoint._files import Source, load

_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

# Settings that vLLM reads and transformers does not write, by model type.
_SETTINGS: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "deepseek_v3": _BIASED_ROUTER,
    "deepseek_v32": _BIASED_ROUTER,
    "deepseek_v4": {"topk_method": "noaux_tc", "expert_dtype": "fp8"},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {**_BIASED_ROUTER, "first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm_moe_dsa": _BIASED_ROUTER,
    "gte": {"position_embedding_type": "rope"},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 128,
        "route_norm": True,
        "qk_norm": True,
    },
    "qwen4_exp_text": {"output_gate_type": "sigmoid"},
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "minimax_m2": {"rotary_dim": 64, "use_routing_bias": True, "scoring_func": "sigmoid"},
}
_QWEN4 = {
    "hc_lowrank": 124,  # with hc_count, a multiple of 16: else vLLM adds rows that nothing fills
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_GEMMA4_TOWER = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "position_embedding_size": 128,
}
# What every released model has, and the tiny one would lack.
_PARTS: dict[str, dict[str, Any]] = {
    "Gemma4ForConditionalGeneration": {"vision_config": _GEMMA4_TOWER},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": {"moe_intermediate_size": 384}},
    **{
        f"Llava{kind}ForConditionalGeneration": {"vision_feature_layer": -1}  # it has one layer
        for kind in ("", "Next", "NextVideo")
    },
    "Qwen4ExpForCausalLM": _QWEN4,
    "Qwen4ExpForConditionalGeneration": {"text_config": _QWEN4},
}
_TRANSPOSED_STACKS = ("Qwen3VLMoeForConditionalGeneration",)
# The released spelling of tensor names, for the architectures that a pattern matches.
_RENAMES = {
    ".*": [
        (
            r"\bvision_tower\.(?=embeddings|encoder|p\w+_layrnorm|post_layernorm|head)",
            r"\g<0>vision_model.",
        )
    ],
    "InternVL.*|Qianfan.*|MiniCPM.*|Gemma4.*|.*Lfm.*": [
        (r"vision_tower\.vision_model\.", "vision_tower.")
    ],
    "DeepseekV4.*": [
        (r"^model\.", ""),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"^embed_tokens", "embed"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
}


def among(architectures: Iterable[str]) -> list[str]:
    """Those that transformers has a class for."""
    import transformers

    return sorted(set(architectures) & set(transformers.__all__))


def sample(architecture: str, cache: Path) -> Source:
    """The headers and the config of an architecture's checkpoint, which is kept in `cache`."""
    if not (folder := cache / architecture).exists():
        tiny = _tiny()
        settings = tiny.OVERRIDES.get(architecture, {}) | _PARTS.get(architecture, {})
        with mock.patch.dict(tiny.OVERRIDES, {architecture: settings}):
            tiny.build(architecture).save_pretrained(folder)
    saved = load(folder)
    renamed = (t._replace(name=_released(architecture, t.name)) for t in saved.tensors.values())
    tensors = {tensor.name: tensor for tensor in renamed}
    for name, tensor in tensors.items() if architecture in _TRANSPOSED_STACKS else ():
        if ".experts." in name:
            count, rows, columns = tensor.shape
            tensors[name] = tensor._replace(shape=(count, columns, rows))
    return dataclasses.replace(saved, tensors=tensors, config=_completed(saved.config))


def _tiny() -> Any:
    if (tests := str(Path(__file__).parents[2] / "tests")) not in sys.path:
        sys.path.append(tests)
    from support import tiny

    return tiny


def _released(architecture: str, name: str) -> str:
    for architectures, renames in _RENAMES.items():
        for old, new in renames if re.fullmatch(architectures, architecture) else ():
            name = re.sub(old, new, name)
    return name


def _completed(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    more = _SETTINGS.get(config.get("model_type", ""), {})
    missing = {key: value for key, value in more.items() if config.get(key) is None}
    return {key: _completed(value) for key, value in config.items()} | missing
