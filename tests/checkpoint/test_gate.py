"""What `check` would fail is mended or refused, and a refusal's advice can be followed."""

import ast
import json
import re
import sys

import pytest
import torch
import transformers

from fp8kit import checkpoint

from support import models, real_loads, tiny
from support.checkpoints import (
    config_of,
    edit_config,
    llama_tensors,
    tensors_in,
    write_llama,
    write_model,
)
from support.commands import command

CT = "compressed-tensors"


def saved(name, folder, dtype=torch.bfloat16):
    tiny.build(name).to(dtype).save_pretrained(folder)
    return folder


def test_an_ordinary_language_model_needs_no_mending(tmp_path):
    summary = checkpoint.quantize(write_llama(tmp_path / "in", layers=1), tmp_path / "out")
    assert "dequantize" not in config_of(summary.out)["quantization_config"]


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("T5ForConditionalGeneration", lambda model: model.generate(models.TOKENS, max_length=3)),
        ("CLIPModel", lambda model: model.get_text_features(models.TOKENS)),
        ("BertForSequenceClassification", lambda model: model.forward(models.TOKENS)),
    ],
)
def test_a_model_that_is_called_in_parts_is_mended(name, run, tmp_path):
    out = checkpoint.quantize(saved(name, tmp_path / "in"), tmp_path / "out").out
    run(models.load(out))
    edit_config(out, dequantize=False)  # as other tools write it
    assert checkpoint.check(out, loader="transformers").findings[0].code == "bypassed-hook"
    with pytest.raises(RuntimeError):
        run(models.load(out))
    run(models.load(checkpoint.convert(out, tmp_path / "again", dialect=CT).out))


def test_a_class_that_cannot_widen_on_loading_is_declared_bfloat16(tmp_path):
    source = saved("HrmTextForCausalLM", tmp_path / "in", torch.float32)
    summary = checkpoint.quantize(source, out := tmp_path / "out", scheme="mxfp8")
    assert config_of(out)["dtype"] == "bfloat16"
    assert "config-mended" in {finding.code for finding in summary.warnings}
    assert models.logits(models.load(out)).isfinite().all()


def test_an_undeclared_type_stays_that_of_the_weights(tmp_path):
    """The first tensor by name is then a float32 scale, which transformers would go by."""
    tensors = {name: x for name, x in llama_tensors(1).items() if name != "lm_head.weight"}
    config = config_of(write_llama(tmp_path / "whole", layers=1)) | {"tie_word_embeddings": True}
    del config["dtype"]
    source = write_model(tmp_path / "in", tensors, config, shards=len(tensors))
    out = checkpoint.quantize(source, tmp_path / "out", scheme="nvfp4").out
    assert models.load(out).dtype == models.load(source).dtype == torch.bfloat16


def test_the_default_scheme_gives_way_to_one_that_loads(tmp_path):
    source = write_llama(tmp_path / "in", layers=1, inner=192)
    summary = checkpoint.quantize(source, tmp_path / "out", dialect="fp8")
    assert "scheme='tensor'" in summary.warnings[0].remedy
    models.assert_loads_exactly(summary.out)


def advised(error, options):
    """The options that each piece of a refusal's advice leads to."""
    for offer in re.search(r"(?:Instead|there too), (.*)\.\n", str(error))[1].split(", or "):
        verb, keywords = re.fullmatch(r"(\w+) `(.*)`", offer).groups()
        if verb == "drop":
            yield {key: value for key, value in options.items() if key != keywords}
        else:
            call = ast.parse(f"f({keywords})", mode="eval").body
            yield options | {word.arg: ast.literal_eval(word.value) for word in call.keywords}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MixtralForCausalLM", {"scheme": "nvfp4"}),
        ("MixtralForCausalLM", {"scheme": "mxfp8", "weights_only": True}),
        ("MixtralForCausalLM", {"scheme": "block", "dialect": CT, "scales": "search"}),
        ("LlamaForCausalLM", {"include": "embed_tokens"}),
        ("HrmTextForCausalLM", {"skip": "gqkv_proj"}),
        ("HrmTextForCausalLM", {"dialect": "fp8"}),
    ],
)
def test_advice_works(name, options, tmp_path):
    source = saved(name, tmp_path / "in")
    with pytest.raises(checkpoint.CheckpointError) as refusal:
        checkpoint.quantize(source, tmp_path / "out", **options)
    assert "fp8kit dequantize" not in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 5
    wanted = models.logits(models.load(source))
    for number, better in enumerate(advised(refusal.value, options)):
        out = checkpoint.quantize(source, tmp_path / str(number), **better).out
        assert real_loads.distance(models.logits(models.load(out)), wanted) < 0.5


@pytest.mark.parametrize("options", [{"scheme": "mxfp8"}, {"weights_only": True}], ids=str)
def test_advice_on_vllm_leads_to_a_model_that_both_loaders_take(options, tmp_path):
    source = saved("MixtralForCausalLM", tmp_path / "in")
    warnings = checkpoint.quantize(source, tmp_path / "out", **options).warnings
    (remedy,) = {finding.remedy for finding in warnings if finding.loader == "vllm"}
    for number, better in enumerate(advised(f"{remedy}.\n", options)):
        out = checkpoint.quantize(source, tmp_path / str(number), **better).out
        assert checkpoint.check(out).verdicts == {"transformers": "loads", "vllm": "loads"}


def test_advice_of_several_patterns_repeats_the_flag(tmp_path):
    source = saved("MixtralForCausalLM", tmp_path / "in")
    said = command("quantize", source, tmp_path / "out", "--weights-only", "--dry-run")
    assert re.search(
        r"add( --skip '\S+\.w[123]'){3}", " ".join((said.stdout + said.stderr).split())
    )


def test_no_advice_is_given_where_nothing_works(tmp_path):
    with pytest.raises(checkpoint.CheckpointError, match="No other options avoid this"):
        checkpoint.quantize(saved("GPT2LMHeadModel", tmp_path / "in"), tmp_path / "out")


def test_calibration_is_advised_only_where_it_runs(tmp_path):
    for name, is_advised in ("LlamaForCausalLM", True), ("ViTModel", False):
        source = saved(name, tmp_path / name)
        summary = checkpoint.quantize(source, tmp_path / "out", scheme="nvfp4", dry_run=True)
        assert any("--static" in each.remedy for each in summary.warnings) == is_advised


def test_findings_of_one_kind_are_one_message(tmp_path):
    source = write_llama(tmp_path / "in")
    summary = checkpoint.quantize(source, tmp_path / "out", dialect="fp8", scheme="tensor")
    (warning,) = summary.warnings
    assert {warning.tensor, *warning.others} == set(summary.changed)
    assert command("check", summary.out).stdout.count(warning.cause) == 1
    listed = json.loads(command("check", summary.out, "--json").stdout)["findings"]
    assert {finding["tensor"] for finding in listed} == set(summary.changed)


def test_a_bad_scale_is_not_converted(tmp_path):
    good = checkpoint.quantize(write_llama(tmp_path / "in", layers=1), tmp_path / "good").out
    tensors = tensors_in(good)
    tensors["model.layers.0.mlp.up_proj.weight_scale"][3] = 0
    bad = write_model(tmp_path / "bad", tensors, config_of(good))
    with pytest.raises(checkpoint.CheckpointError, match=r"up_proj\.weight_scale: 1 of its"):
        checkpoint.convert(bad, tmp_path / "out", dialect=CT)


def test_a_model_of_timm_is_refused(tmp_path):
    config = {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": {}}
    source = write_model(tmp_path / "in", {"blocks.0.mlp.fc1.weight": torch.ones(8, 8)}, config)
    with pytest.raises(checkpoint.CheckpointError, match=r"timm, read no dialect\.\n  No other"):
        checkpoint.quantize(source, tmp_path / "out")


def test_a_model_of_diffusers_is_refused_in_this_dialect_and_can_be_dequantized(tmp_path):
    from diffusers import DiTTransformer2DModel as Dit

    Dit(2, 16, num_layers=1, sample_size=8, norm_num_groups=4).save_pretrained(tmp_path / "in")
    dialect = "compressed-tensors"
    with pytest.raises(checkpoint.CheckpointError, match="diffusers has a dialect of its own"):
        checkpoint.quantize(tmp_path / "in", tmp_path / "out", dialect=dialect)
    summary = checkpoint.quantize(tmp_path / "in", tmp_path / "out", dialect=dialect, force=True)
    with pytest.raises(ValueError, match="quantiz"):
        Dit.from_pretrained(summary.out)
    plain = checkpoint.dequantize(summary.out, tmp_path / "plain").out
    found, wanted = (Dit.from_pretrained(each).state_dict() for each in (plain, tmp_path / "in"))
    assert all(real_loads.distance(found[name], wanted[name]) < 0.04 for name in summary.changed)


@pytest.mark.parametrize("name", ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"])
def test_experts_that_were_published_apart_are_stacked_again(name, tmp_path, monkeypatch):
    tensors, wanted = tensors_in(source := saved(name, tmp_path / "in")), {}
    for stack in [each for each in tensors if ".experts." in each]:
        wanted[stack] = (codes := (tensors.pop(stack) * 512).to(torch.float8_e4m3fn)).float() / 512
        experts, _, leaf = stack.rpartition(".")
        members = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for number, whole in enumerate(codes):
            for member, matrix in zip(members, whole.chunk(len(members)), strict=True):
                tensors[f"{experts}.{number}.{member}.weight"] = matrix.clone()
                tensors[f"{experts}.{number}.{member}.weight_scale"] = torch.tensor(1 / 512)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8"}
    config = config_of(source) | {"quantization_config": settings}
    apart = write_model(tmp_path / "apart", tensors, config)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        plain = checkpoint.dequantize(apart, tmp_path / "plain", dtype="float32").out
    found = getattr(transformers, name).from_pretrained(plain).state_dict()
    assert wanted
    assert all(torch.equal(found[stack], values) for stack, values in wanted.items())
