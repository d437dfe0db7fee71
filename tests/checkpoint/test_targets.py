"""The targets of compressed-tensors' config groups, against that library and transformers."""

import random

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint._dialects.groups import EMBEDDING, LINEAR, Groups

from support import models, packed
from support.checkpoints import config_of, edit_config, tensors_in

PATTERNS = [
    *("re:.*_proj$", "re:.*mlp", "re:mlp", "re:.*(q|k|v)_proj", r"re:model\.layers\.1\.", "re:.*"),
    *("re:(?i).*DOWN", r"re:.*layers\.0.*gate", "re:lm_", "re:.*embed_tokens", "re:(?!.*attn)"),
    *("Linear", "Embedding", "Module", "down_proj", "model.layers.0", "model.layers.0.mlp"),
]


def test_generated_configs_match_as_in_the_library():
    with torch.device("meta"):
        model = packed.tiny_model("llama", num_hidden_layers=2)
    kinds = {torch.nn.Linear: LINEAR, torch.nn.Embedding: EMBEDDING}
    classes = {name: kinds[type(m)] for name, m in model.named_modules() if type(m) in kinds}
    pool, overlaps = [*PATTERNS, *classes], 0
    for seed in range(100):
        draw = random.Random(seed)
        targets = [draw.sample(pool, draw.randint(1, 4)) for _ in range(draw.randint(1, 4))]
        ignore = draw.sample(pool, draw.randint(0, 2))
        schemes = [preset_name_to_scheme("FP8_DYNAMIC", each) for each in targets]
        config = QuantizationConfig(config_groups={f"{n}": s for n, s in enumerate(schemes)})
        config.ignore = ignore
        apply_quantization_config(model, config, show_progress=False)
        groups = Groups([(each, each) for each in targets], ignore)
        for name, own in classes.items():
            scheme = vars(model.get_submodule(name)).pop("quantization_scheme", None)
            assert groups.in_transformers(name, own) == (scheme and scheme.targets), (seed, name)
            overlaps += len(groups.matching(name, own)) > 1
    assert overlaps > 200


def compress(model, folder, *groups):
    """Write a checkpoint with compressed-tensors itself. Each group is a preset and its targets."""
    schemes = {f"group_{n}": preset_name_to_scheme(*group) for n, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weights, whole = scheme.weights, None
            blocks = layer.weight.data.unflatten(-1, (-1, weights.group_size or layer.in_features))
            if weights.strategy == "tensor_group":
                layer.weight_global_scale.data = whole = torch.tensor([2.0**14])
            scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), weights, whole)
            layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def declare(folder, *groups):
    """Give the groups, by their bits, this order and these targets."""
    stored = config_of(folder)["quantization_config"]["config_groups"].values()
    by_bits = {group["weights"]["num_bits"]: group for group in stored}
    listed = [by_bits[bits] | {"targets": targets} for bits, targets in groups]
    edit_config(folder, config_groups={f"group_{n}": group for n, group in enumerate(listed)})


def assert_judged_as_it_runs(folder, wanted, loads):
    """fp8kit reads the model either way, and knows whether transformers does."""
    ours = models.logits(fp8.torch.load(folder)).float()
    assert (ours - wanted).norm() < 0.05 * wanted.norm()
    try:
        runs = torch.equal(models.logits(models.load(folder)).float(), wanted)
    except (AssertionError, RuntimeError, ValueError):
        runs = False
    verdict = checkpoint.check(folder).verdicts["transformers"]
    assert (runs, verdict) == (loads, "loads" if loads else "fails")


DOWN = ["model.layers.0.mlp.down_proj"]


@pytest.mark.parametrize(
    ("groups", "loads", "in_vllm"),
    [
        ([(4, ["re:.*_proj$"]), (8, DOWN)], True, "fails"),
        ([(8, DOWN), (4, ["re:.*_proj$"])], True, "loads"),
        ([(4, ["re:model.*_proj$"]), (8, ["re:.*down_proj$"])], True, "fails"),
        ([(8, ["re:model.*down_proj$"]), (4, ["re:.*_proj$"])], False, "loads"),
        ([(8, DOWN), (4, [*DOWN, "Linear"])], False, "fails"),
    ],
)
def test_overlapping_targets(groups, loads, in_vllm, tmp_path):
    folder = compress(
        packed.tiny_model("llama"), tmp_path, ("NVFP4A16", ["Linear"]), ("FP8_DYNAMIC", DOWN)
    )
    declare(folder, (8, DOWN), (4, ["Linear"]))
    wanted = models.logits(models.load(folder)).float()
    declare(folder, *groups)
    if groups[1][1][0] in DOWN and groups[1][0] == 4:  # no group is left that describes the layer
        assert not checkpoint.check(folder, loader="transformers").ok
    else:
        assert_judged_as_it_runs(folder, wanted, loads)
    assert checkpoint.check(folder, loader="vllm").verdicts == {"vllm": in_vllm}


@pytest.mark.parametrize("preset", ["NVFP4A16", "FP8_DYNAMIC"])
def test_targets_name_modules_after_renames(preset, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.LlavaConfig(
        text_config=packed.SIZES | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model"},
        image_token_index=95,
    )
    model = transformers.LlavaForConditionalGeneration(config).bfloat16()
    folder = compress(model, tmp_path / "in", (preset, [r"re:model\.language_model\..*_proj$"]))
    wanted = models.logits(models.load(folder)).float()
    assert_judged_as_it_runs(folder, wanted, loads=True)
    assert checkpoint.check(folder).verdicts["vllm"] == "unverified"
    out = checkpoint.convert(folder, tmp_path / "out", dialect="compressed-tensors").out
    assert_judged_as_it_runs(out, wanted, loads=True)
    declare(folder, (4 if "FP4" in preset else 8, [r"re:language_model\.model\..*_proj$"]))
    assert_judged_as_it_runs(folder, wanted, loads=False)


def test_a_pattern_for_each_expert_serves_their_stack(tmp_path):
    packed.tiny_model("qwen3_moe", **packed.MIXTURE).save_pretrained(tmp_path / "wide")
    folder = checkpoint.quantize(tmp_path / "wide", tmp_path / "in", scheme="channel").out
    wanted = models.logits(models.load(folder)).float()
    declare(folder, (8, [r"re:.*experts\.\d+\..*_proj$", "re:.*self_attn.*_proj$"]))
    assert_judged_as_it_runs(folder, wanted, loads=True)


def runs_as(folder, wanted):
    try:
        return torch.equal(models.logits(models.load(folder)), wanted)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return False


def test_verdicts_on_generated_configs_are_those_of_real_loads(tmp_path):
    own = ("NVFP4A16", ["re:.*self_attn.*_proj$"]), ("FP8_DYNAMIC", ["re:.*mlp.*_proj$"])
    folder = compress(packed.tiny_model("qwen3"), tmp_path, *own)
    wanted, outcomes = models.logits(models.load(folder)), []
    pool = [*PATTERNS, "re:.*self_attn", "re:.*self_attn$", "model.layers.0.self_attn", "re:.*norm"]
    for seed in range(80):
        draw = random.Random(seed)
        groups = [
            (bits, [*targets, *draw.sample(pool, draw.randint(0, 1))])
            for bits, (_, targets) in zip((4, 8), own, strict=True)
        ]
        declare(folder, *draw.sample(groups, 2))
        edit_config(folder, ignore=["lm_head", *draw.sample(pool, draw.random() < 0.2)])
        outcomes.append("loads" if runs_as(folder, wanted) else "fails")
        verdicts = checkpoint.check(folder, loader="transformers").verdicts
        assert verdicts == {"transformers": outcomes[-1]}, config_of(folder)["quantization_config"]
    assert 20 < outcomes.count("loads") < 60


@pytest.mark.parametrize(
    ("target", "verdict"),
    [("Embedding", "fails"), ("re:.*self_attn$", "fails"), ("LlamaAttention", "unverified")],
)
def test_a_target_that_is_no_linear_layer(target, verdict, tmp_path):
    folder = compress(packed.tiny_model("llama"), tmp_path / "in", ("NVFP4A16", ["Linear"]))
    wanted = models.logits(models.load(folder))
    declare(folder, (4, ["Linear", target]))
    assert not runs_as(folder, wanted)
    assert checkpoint.check(folder, loader="transformers").verdicts == {"transformers": verdict}
    assert runs_as(
        checkpoint.convert(folder, tmp_path / "out", dialect="compressed-tensors").out, wanted
    )


def test_a_packed_layer_that_the_config_ignores_can_be_repaired(tmp_path):
    folder = compress(packed.tiny_model("llama"), tmp_path / "in", ("NVFP4A16", ["Linear"]))
    wanted = models.logits(models.load(folder))
    edit_config(folder, ignore=["lm_head", "re:.*down_proj"])
    assert not runs_as(folder, wanted)
    assert "wrongly-skipped" in {f.code for f in checkpoint.check(folder).findings if not f.loader}
    assert runs_as(
        checkpoint.convert(folder, tmp_path / "out", dialect="compressed-tensors").out, wanted
    )


def test_a_target_may_name_the_module_of_all_experts(tmp_path):
    packed.tiny_model("qwen3_moe", **packed.MIXTURE).save_pretrained(tmp_path / "wide")
    folder = checkpoint.quantize(tmp_path / "wide", tmp_path / "in", scheme="mxfp4").out
    wanted = models.logits(models.load(folder))
    declare(folder, (4, ["re:.*mlp.experts$", "re:.*self_attn.*_proj$"]))
    assert runs_as(folder, wanted)
    assert checkpoint.check(folder).verdicts == {"transformers": "loads", "vllm": "unverified"}


@pytest.mark.parametrize(
    ("scheme", "end", "dtype"),
    [
        ("mxfp4", "weight_scale", torch.float8_e8m0fnu),
        ("mxfp8", "weight_scale", torch.float8_e8m0fnu),
        ("nvfp4", "weight_scale", torch.uint8),
        ("mxfp4", "weight_packed", torch.int8),
    ],
)
def test_the_same_bytes_in_another_type(scheme, end, dtype, tmp_path):
    packed.tiny_model("llama").save_pretrained(tmp_path / "wide")
    usual = checkpoint.quantize(tmp_path / "wide", tmp_path / "usual", scheme=scheme).out
    wanted = models.logits(models.load(usual))
    tensors = {n: t.view(dtype) if n.endswith(end) else t for n, t in tensors_in(usual).items()}
    folder = packed.write(tmp_path / "in", tensors, config_of(usual))
    assert not runs_as(folder, wanted)
    assert checkpoint.check(folder).verdicts == {"transformers": "fails", "vllm": "unverified"}
    assert runs_as(
        checkpoint.convert(folder, tmp_path / "out", dialect="compressed-tensors").out, wanted
    )
