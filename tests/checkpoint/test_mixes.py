"""Checkpoints whose layers have different schemes, in real transformers and compressed-tensors."""

import json
import re

import pytest
import torch
import transformers

import fp8kit as fp8
import fp8kit.torch
from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import prepare
from fp8kit.cli.text import with_flags

from support import language_models, models, tiny
from support.checkpoints import config_of, edit_config, tensors_in, write_llama
from support.commands import command
from support.models import assert_transformers_has_its_values

MIX = {"layers.0.mlp": "nvfp4", "down_proj": "mxfp4", "o_proj": "block", "*": "channel"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("llama"), shards=2)
    (folder / "README.md").write_text("---\ntags: [fp4, fp8, mxfp8]\n---\nA model.\n")
    return folder


def faults_of(folder, loader):
    return {
        f.code for f in checkpoint.check(folder, loader=loader).findings if f.severity == "fault"
    }


def test_each_layer_is_as_under_its_own_scheme(llama, tmp_path):
    summary = checkpoint.quantize(llama, tmp_path / "mix", scheme=MIX)
    assert summary.schemes["model.layers.0.mlp.down_proj.weight"] == "nvfp4"  # the first match
    assert summary.schemes["model.layers.1.mlp.down_proj.weight"] == "mxfp4"
    mixed = tensors_in(tmp_path / "mix")
    for kind in MIX.values():
        checkpoint.quantize(llama, tmp_path / kind, scheme=kind)
        for name, tensor in tensors_in(tmp_path / kind).items():
            if summary.schemes.get(f"{name.rpartition('.')[0]}.weight") == kind:
                assert torch.equal(mixed[name].view(torch.uint8), tensor.view(torch.uint8)), name
    assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")
    assert set(checkpoint.check(tmp_path / "mix").verdicts.values()) == {"loads"}
    groups = config_of(tmp_path / "mix")["quantization_config"]["config_groups"].values()
    assert [g["format"] for g in groups if not g["input_activations"]] == ["nvfp4-pack-quantized"]
    card = (tmp_path / "mix" / "README.md").read_text()
    assert "FP4 (e2m1fn) and FP8 (e4m3fn)" in card
    assert '["fp4", "fp8"]' in card

    base = transformers.AutoModel.from_pretrained(tmp_path / "mix")
    base(models.TOKENS)
    models.assert_same_weights(base, models.load(tmp_path / "plain").model)

    checkpoint.convert(tmp_path / "mix", tmp_path / "again", dialect="compressed-tensors")
    again = tensors_in(tmp_path / "again")
    assert again.keys() == mixed.keys()
    assert all(torch.equal(again[n].view(torch.uint8), mixed[n].view(torch.uint8)) for n in mixed)
    assert_transformers_has_its_values(tmp_path / "again", tmp_path / "plain again")


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("Qwen3MoeForCausalLM", {"experts": "mxfp4"}),
        ("MixtralForCausalLM", {"self_attn": "nvfp4"}),
        ("Qwen2MoeForCausalLM", {"experts": "mxfp4", "shared_expert": "nvfp4"}),
        ("Glm4MoeForCausalLM", {"shared_experts": "nvfp4"}),
        ("Llama4ForCausalLM", {"experts": "mxfp4"}),
        ("LlavaForConditionalGeneration", {"mlp": "nvfp4"}),
    ],
)
def test_experts_and_renamed_modules(name, scheme, tmp_path):
    tiny.build(name).save_pretrained(tmp_path / "source")
    summary = checkpoint.quantize(tmp_path / "source", tmp_path / "mix", scheme=scheme)
    assert set(summary.schemes.values()) == {"channel", *scheme.values()}
    assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")
    groups = config_of(tmp_path / "mix")["quantization_config"]["config_groups"].values()
    assert "experts.1" not in json.dumps(list(groups))
    modules = [name for name, _ in models.load(tmp_path / "plain").named_modules()]
    for module in (*modules, *(name.removesuffix(".weight") for name in summary.changed)):
        matching = [
            any(t == module or (t[:3] == "re:" and re.match(t[3:], module)) for t in g["targets"])
            for g in groups
        ]
        assert sum(matching) <= 1, module


def test_experts_under_two_schemes_are_refused_as_transformers_misloads_them(tmp_path):
    tiny.build("Qwen3MoeForCausalLM").save_pretrained(source := tmp_path / "source")
    scheme = {"layers.0.*.experts": "mxfp4"}
    with pytest.raises(CheckpointError, match="widens all experts by one config group"):
        checkpoint.quantize(source, tmp_path / "mix", scheme=scheme)
    checkpoint.quantize(source, tmp_path / "mix", scheme=scheme, force=True)
    with pytest.raises((AssertionError, RuntimeError)):
        assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")
    with pytest.raises(CheckpointError, match=r"experts\.1\..* stack a layer's experts"):
        checkpoint.quantize(source, tmp_path / "split", scheme={"experts.1": "tensor"})


@pytest.mark.parametrize("kind", ["tensor", "block", "mxfp8", "nvfp4", "mxfp4"])
def test_verdicts_on_widening_a_mix_as_it_loads(llama, kind, tmp_path):
    checkpoint.quantize(llama, mix := tmp_path / "mix", scheme={"mlp": kind})
    edit_config(mix, dequantize=True)
    if kind == "tensor":
        assert checkpoint.check(mix).verdicts["transformers"] == "loads"
        assert_transformers_has_its_values(mix, tmp_path / "plain")
    else:
        assert faults_of(mix, "transformers") == {"mixed-widening"}
        with pytest.raises((AssertionError, RuntimeError)):
            assert_transformers_has_its_values(mix, tmp_path / "plain")


def test_a_float32_model_is_mended(tmp_path):
    source = write_llama(tmp_path / "source", dtype=torch.float32)
    summary = checkpoint.quantize(source, tmp_path / "mix", scheme={"mlp": "nvfp4"})
    assert "config-mended" in {warning.code for warning in summary.warnings}
    assert models.logits(models.load(tmp_path / "mix")).isfinite().all()


def test_check_finds_fused_layers_that_differ(llama, tmp_path):
    prepared = prepare(llama, tmp_path, scheme="channel")

    def split(layer):
        return layer._replace(inputs=None) if "q_proj" in layer.weight.name else layer

    prepared.revised(prepared.plan.with_layers(split)).write()
    assert faults_of(tmp_path, "vllm") == {"mixed-fusion"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": {"q_proj": "nvfp4"}}, r"nvfp4 to \S+q_proj.*fuse|nvfp4 to \S+q_proj, but"),
        ({"scheme": {"nothing": "nvfp4"}}, "'nothing' of `scheme` matches no matrix"),
        ({"scheme": {"mlp": "nvfp4", "down_proj": "block"}}, "put narrower patterns first"),
        ({"scheme": {"lm_head": "nvfp4"}}, "stay wide.*output head"),
        ({"scheme": {"mlp": "int4"}}, "int4"),
        ({"scheme": {"re:(": "nvfp4"}}, "not a regular expression"),
        ({"scheme": {"mlp": "tensor", "*": "block"}, "dialect": "fp8"}, "one scheme for all"),
        ({"scheme": {"mlp": "tensor"}, "scales": "search"}, "gains nothing from a search"),
    ],
)
def test_refusals(llama, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        checkpoint.quantize(llama, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_an_exact_name_wins_and_skip_wins_over_all(llama, tmp_path):
    scheme = {"mlp": "nvfp4", "model.layers.1.mlp.down_proj": "block", "o_proj": "mxfp8"}
    summary = checkpoint.quantize(llama, tmp_path, scheme=scheme, skip="o_proj", dry_run=True)
    assert summary.schemes["model.layers.1.mlp.down_proj.weight"] == "block"
    assert "mxfp8" not in summary.schemes.values()


def test_the_command_line(llama, tmp_path):
    done = command("quantize", llama, tmp_path, "--scheme", "block", "--scheme", "mlp=nvfp4")
    assert "14 weights (8 block, 6 nvfp4)" in done.stdout, done.stderr
    twice = command("quantize", llama, tmp_path, "--scheme", "block", "--scheme", "*=nvfp4")
    assert "both block and nvfp4" in twice.stderr
    flags = with_flags("`scheme={'mlp': 'nvfp4', '*': 'block'}`")
    assert flags == "--scheme mlp=nvfp4 --scheme '*=block'"


def test_static_scales_go_to_the_schemes_that_have_them(llama, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, dtype="bfloat16",
    )  # fmt: skip
    language_models.save(tmp_path / "source", config)
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on, again and again. " * 60)
    scheme = {"mlp": "nvfp4", "o_proj": "mxfp8"}
    fp8kit.torch.calibrate(
        tmp_path / "source", tmp_path / "mix", scheme=scheme, static=True, text=text
    )
    scales = {
        ".".join(n.split(".")[-2:]) for n in tensors_in(tmp_path / "mix") if "proj.input" in n
    }
    assert scales == {f"{x}_proj.input_scale" for x in "qkv"} | {
        f"{x}_proj.input_global_scale" for x in ("gate", "up", "down")
    }
    assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")


def test_export_keeps_each_layers_recipe(llama, tmp_path):
    model = fp8.torch.convert(models.load(llama), "rowwise", skip=["lm_head", "mlp"])
    for layer in model.model.layers:
        fp8.torch.convert(layer.mlp, "mxfp8")
    summary = fp8.torch.export(model, tmp_path / "mix")
    assert {("mlp" in name, kind) for name, kind in summary.schemes.items()} == {
        (True, "mxfp8"),
        (False, "channel"),
    }
    weight = model.model.layers[0].mlp.up_proj.weight.detach()
    stored = tensors_in(tmp_path / "mix")["model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(
        stored.view(torch.uint8), fp8.quantize(weight, "mxfp8").data.view(torch.uint8)
    )
    assert models.logits(models.load(tmp_path / "mix")).isfinite().all()


def test_a_mix_is_not_advised_to_be_widened_on_loading(llama, tmp_path):
    checkpoint.quantize(llama, source := tmp_path / "source", dialect="fp8")
    summary = checkpoint.quantize(source, tmp_path / "mix", scheme={"mlp": "mxfp4"})
    (remedy,) = {each.remedy for each in summary.warnings if each.code == "rounded-scale"}
    assert "dequantize" not in remedy
    config = config_of(tmp_path / "mix")
    config["quantization_config"]["dequantize"] = True
    (tmp_path / "mix" / "config.json").write_text(json.dumps(config))
    with pytest.raises((AssertionError, RuntimeError, KeyError)):
        assert_transformers_has_its_values(tmp_path / "mix", tmp_path / "plain")


def test_a_plan_with_a_packed_scheme_is_refused_before_anything_is_written(llama, tmp_path):
    prepared = prepare(llama, tmp_path / "out", scheme="nvfp4")
    plan = prepared.plan.with_layers(lambda x: x._replace(scheme=fp8.Scheme.of("mxfp4")))
    with pytest.raises(ValueError, match=r"_proj.weight has a packed scheme"):
        prepared.revised(plan)
