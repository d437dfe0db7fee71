"""What `quantize` decides by itself, says that it has decided, and lets the user overrule."""

import json

import pytest
import torch
import transformers

from fp8kit import checkpoint

from support import models, real_loads, tiny
from support.checkpoints import llama_tensors, tensors_in, write_llama, write_model
from support.commands import command

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}


def saved(name, folder, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    kind(kind.config_class(**settings)).bfloat16().save_pretrained(folder)
    return folder


def codes(summary):
    return {finding.code: finding for finding in summary.warnings}


def test_a_sentence_model_needs_no_hook(tmp_path):
    source = saved("BertModel", tmp_path / "in", vocab_size=96, **SMALL)
    (source / "modules.json").write_text(json.dumps([{"idx": 0, "path": ""}]))
    out = checkpoint.quantize(source, tmp_path / "out").out
    # sentence-transformers calls `forward` itself, so no hook runs.
    with torch.no_grad():
        found, wanted = (models.load(p).forward(models.TOKENS)[0].float() for p in (out, source))
    assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_a_vision_model_is_not_its_own_tower(tmp_path):
    source = saved("ViTForImageClassification", tmp_path / "in", image_size=32, **SMALL)
    summary = checkpoint.quantize(source, tmp_path / "out")
    assert len(summary.changed) == 6
    assert set(summary.skipped.values()) == {"output head"}


def test_include_overrides_a_default_skip(tmp_path):
    source = write_llama(tmp_path / "in", layers=1)
    assert command("quantize", source, tmp_path / "out", "--include", "lm_head").returncode == 0
    assert tensors_in(tmp_path / "out")["lm_head.weight"].dtype == torch.float8_e4m3fn
    models.assert_loads_exactly(tmp_path / "out")
    with pytest.raises(checkpoint.CheckpointError, match=r"embed_tokens.*no Linear"):
        checkpoint.quantize(source, tmp_path / "table", include="embed_tokens")
    with pytest.raises(checkpoint.CheckpointError, match="`include='norm'` matches no matrix"):
        checkpoint.quantize(source, tmp_path / "norm", include="norm")


@pytest.mark.parametrize(("rows", "share"), [(400, None), (2096, "50%")])
def test_a_warning_gives_the_share_that_stays_wide(tmp_path, rows, share):
    tensors = llama_tensors(layers=1)  # its layers hold as much as 2176 rows of the embedding
    tensors["model.embed_tokens.weight"] = torch.ones(rows, 256, dtype=torch.bfloat16)
    summary = checkpoint.quantize(write_model(tmp_path / "in", tensors), tmp_path / "out")
    if share:
        assert codes(summary)["mostly-wide"].cause == (
            f"{share} of the matrices' bytes stay wide (48% embedding, 2% output head)"
        )
    else:
        assert "mostly-wide" not in codes(summary)


def test_llama_4s_experts_are_quantized_and_stacked_again(tmp_path):
    settings = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size_mlp": 128}
    settings |= SMALL | {"intermediate_size": 64, "num_local_experts": 3, "vocab_size": 96}
    source = saved("Llama4ForCausalLM", tmp_path / "in", pad_token_id=0, **settings)
    summary = checkpoint.quantize(source, tmp_path / "fp8")
    assert sum(".experts." in name for name in summary.changed) == 3 * 3
    back = checkpoint.dequantize(summary.out, tmp_path / "back").out
    before, after = tensors_in(source), tensors_in(back)
    assert before.keys() == after.keys()
    for name, weight in before.items():
        assert (after[name].float() - weight).norm() <= 0.04 * weight.float().norm(), name
    wanted = models.logits(models.load(back)).float()
    found = models.logits(models.load(summary.out, dense=True)).float()
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_including_a_tower_leaves_its_position_embedding(tmp_path):
    model, source, out = (
        tiny.build("LlavaForConditionalGeneration"),
        tmp_path / "in",
        tmp_path / "out",
    )
    model.save_pretrained(source)
    summary = checkpoint.quantize(source, out, include="vision_tower")
    assert any("vision_tower" in name for name in summary.changed)
    assert {why for name, why in summary.skipped.items() if "vision_tower" in name} == {"embedding"}
    reference = real_loads.write_reference(source, out, tmp_path / "plain")
    real_loads.assert_loads_like(type(model), out, reference)


def test_including_stacks_says_why_they_stay_wide(tmp_path):
    tiny.build("GptOssForCausalLM").save_pretrained(tmp_path / "in")
    with pytest.raises(checkpoint.CheckpointError, match="matches only stacks of experts"):
        checkpoint.quantize(tmp_path / "in", tmp_path / "out", include="experts")


@pytest.mark.parametrize(("skip", "remedy"), [("mlp", "Skip less"), ("q_proj", "fused layers")])
def test_include_is_not_advised_where_it_would_not_help(tmp_path, skip, remedy):
    source = write_llama(tmp_path / "in", layers=1)
    summary = checkpoint.quantize(source, tmp_path / "out", skip=skip, dry_run=True)
    assert remedy in codes(summary)["mostly-wide"].remedy
