"""Tiny checkpoints in each form and architecture that `check` judges for llama.cpp."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

import fp8kit as fp8
from fp8kit.checkpoint._planning import InputRule, prepare

from support.checkpoints import config_of, tensors_in

SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
SIZES |= {"max_position_embeddings": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Every token goes to every expert, so that rounding cannot change its route.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_SETTINGS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": _EXPERTS,
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma3_text": {"query_pre_attn_scalar": 64, "num_hidden_layers": 6},
    "phi3": {"original_max_position_embeddings": 128},
    "olmo3": {"num_hidden_layers": 4},
}
_SCHEMES = {
    "tensor": fp8.Scheme("e4m3fn", scale_format="bfloat16"),
    "channel": fp8.Scheme("e4m3fn", (1, -1), scale_format="bfloat16"),
    "block": fp8.Scheme("e4m3fn", (128, 128), scale_format="bfloat16"),
}


def write_original(folder, model_type="llama", **settings):
    """A random model whose layers differ in size, and whose biases are not zero."""
    torch.manual_seed(0)
    settings = SIZES | _SETTINGS.get(model_type, {}) | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.3)
        elif "norm" not in name:
            weight.data *= 2 ** (1 + torch.randn(()) * 0.4)
    model.bfloat16().save_pretrained(folder)
    return folder


def write_quantized(
    source,
    out,
    scheme="nvfp4",
    attention=None,
    static=False,
    cache=False,
    modelopt=False,
    **options,
):
    """`attention` is another scheme for the attention's layers. Static scales are made up."""

    def revised(layer):
        if attention and "self_attn" in layer.weight.name:
            other = _SCHEMES.get(attention) or fp8.Scheme.of(attention)
            return layer._replace(scheme=other, inputs=None)
        return layer._replace(inputs=InputRule.beside(layer.scheme, 0.25)) if static else layer

    activations = "static" if static else "dynamic"
    prepared = prepare(source, out, scheme=scheme, activations=activations, force=True, **options)
    plan = prepared.plan.with_layers(revised)
    if cache:
        names = (f"model.layers.{n}.self_attn.{x}_scale" for n in (0, 1) for x in "kv")
        plan = plan.with_cache(dict.fromkeys(names, 0.25))
    prepared.revised(plan).write()
    if modelopt:
        _rewrite_as_modelopt(out, scheme, static)
    return out


def _rewrite_as_modelopt(folder, scheme, static):
    tensors = {}
    for name, tensor in tensors_in(folder).items():
        if name.endswith("_global_scale"):
            name = name.replace("weight_global_scale", "weight_scale_2").replace("_global", "")
            tensor = 1 / tensor
        if name.endswith(("scale", "scale_2")) and tensor.dtype != torch.float8_e4m3fn:
            tensor = tensor.float().squeeze()
        tensors[name.removesuffix("_packed")] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    algorithm = {
        "nvfp4": "NVFP4" if static else "W4A16_NVFP4",
        "tensor": "FP8",
        "channel": "FP8_PER_CHANNEL_PER_TOKEN",
    }[scheme]
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    config = config_of(folder) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


class Case(NamedTuple):
    """The options of `write_original` and `write_quantized`, and what llama.cpp does with them.

    `outcome` is "loads", "one scale" if it needs `--outtype bf16`, or the code of the fault.
    """

    model: dict
    form: dict
    outcome: str

    def __str__(self):
        return "-".join(f"{k}={v}" for k, v in (self.model | self.form).items()) or "nvfp4"


_CHANNEL, _CACHE, _STATIC = {"scheme": "channel"}, {"cache": True}, {"static": True}
_FP8, _MODELOPT = {"dialect": "fp8"}, {"modelopt": True}
_WIDE = {"hidden_size": 256}  # so that each matrix has several blocks

FORMS = [
    Case({}, {}, "loads"),
    Case({}, _STATIC | _CACHE, "loads"),
    Case({}, {"skip": "down_proj"}, "loads"),
    Case({}, {"include": "lm_head"}, "loads"),
    Case({"tie_word_embeddings": True, "num_key_value_heads": 1}, {}, "loads"),
    Case({"attention_bias": True}, {}, "loads"),
    Case({"mlp_bias": True}, {}, "scaled-bias"),
    Case({"mlp_bias": True}, _CHANNEL, "loads"),
    Case({"intermediate_size": 160}, {}, "ragged-block"),
    Case({"intermediate_size": 160}, {"skip": "down_proj"}, "loads"),
    Case({}, {"attention": "channel"} | _STATIC | _CACHE, "loads"),
    Case(_WIDE, {"attention": "block"}, "loads"),
    Case({}, {"attention": "tensor"}, "one scale"),
    Case({}, {"attention": "mxfp8"}, "unsupported-dialect"),
    Case(_WIDE, {"scheme": "block", "attention": "channel"}, "unsupported-scheme"),
    Case({}, _CHANNEL | _STATIC | _CACHE, "loads"),
    Case({}, _CHANNEL | {"include": "lm_head"}, "loads"),
    Case(_WIDE | {"intermediate_size": 192}, {"scheme": "block"}, "loads"),
    Case({}, {"scheme": "tensor"} | _STATIC | _CACHE, "one scale"),
    Case({}, {"scheme": "mxfp8"}, "unsupported-dialect"),
    Case({}, {"scheme": "mxfp4"}, "unsupported-dialect"),
    Case(_WIDE | {"intermediate_size": 192}, _FP8 | {"scheme": "block"}, "loads"),
    Case(_WIDE, _FP8 | {"scheme": "block"} | _CACHE, "unsupported-form"),
    Case({}, _FP8 | {"scheme": "tensor"} | _STATIC, "one scale"),
    Case({}, _FP8 | {"scheme": "mxfp8"}, "loads"),
    Case({}, _FP8 | {"scheme": "mxfp8"} | _CACHE, "unsupported-form"),
    Case({}, _MODELOPT, "loads"),
    Case({}, _MODELOPT | _STATIC | _CACHE, "loads"),
    Case({}, _MODELOPT | _CHANNEL | _CACHE, "loads"),
    Case({}, _MODELOPT | {"scheme": "tensor"} | _STATIC, "one scale"),
]

_RUN_NVFP4 = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe")
_RUN_NVFP4_ATTENTION = ("cohere", "gemma", "gemma2", "gemma3_text", "granite", "phi3", "qwen2")
_RUN_NVFP4_ATTENTION += ("exaone4", "qwen2_moe", "smollm3", "starcoder2")
MODEL_TYPES = (*_RUN_NVFP4, *_RUN_NVFP4_ATTENTION, "olmo2", "olmo3")


def _architectures():
    for name in MODEL_TYPES:
        model = {"model_type": name}
        yield Case(model, _CHANNEL, "loads")
        if name in _RUN_NVFP4:
            yield Case(model, {"include": "lm_head"}, "loads")
            yield Case(model, {"attention": "channel"} | _STATIC | _CACHE, "loads")
        else:
            in_attention = "loads" if name in _RUN_NVFP4_ATTENTION else "scale-ignored"
            yield Case(model, {"skip": "mlp"}, in_attention)
            yield Case(model, {"skip": "self_attn"}, "scale-ignored")
    for part in ("experts", "shared_expert"):
        yield Case({"model_type": "qwen2_moe"}, {"skip": part}, "scale-ignored")


ARCHITECTURES = list(_architectures())


def assert_verdict(case, out):
    report = fp8.checkpoint.check(out, loader="llama.cpp")
    faults = {finding.code for finding in report.findings if finding.severity == "fault"}
    verdict = {"loads": "loads", "one scale": "unverified"}.get(case.outcome, "fails")
    assert report.verdicts == {"llama.cpp": verdict}, report.findings
    assert faults == ({case.outcome} if verdict == "fails" else set())
    remedies = " ".join(finding.remedy for finding in report.findings)
    assert ("--outtype bf16" in remedies) == (case.outcome == "one scale")
