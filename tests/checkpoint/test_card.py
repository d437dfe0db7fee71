"""The card's note, read by a Markdown parser, and compared with `check` and with real loads."""

import json
import re
import shutil

import huggingface_hub
import markdown_it
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._writing.destination import Destination
from fp8kit.torch import calibrate

from support import models
from support.checkpoints import config_of, dequantized, files_in, tensors_in
from support.language_models import save, save_tokenizer
from support.needs import ROOT

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 64}
BODY = "> A quote of the author's, with {braces} and \\1\n\n# Model\n"


def with_card(folder):
    (folder / "README.md").write_text(BODY)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return with_card(save(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**SIZES)))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save(folder, transformers.BertConfig(**SIZES), transformers.AutoModel)
    return with_card(save_tokenizer(folder, pad_token="!"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "private-notes.txt"
    path.write_text(" ".join((ROOT / "LICENSE").read_text().split())[: 9 * 64])
    return path


def card_of(out):
    return (out / "README.md").read_text()


def parsed(out):
    return markdown_it.MarkdownIt().enable("table").parse(card_of(out))


def verdicts_in(out):
    tokens = parsed(out)
    cells = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "td_open"]
    return dict(zip(cells[::3], cells[2::3], strict=True))


def snippets_in(out):
    return [token.content for token in parsed(out) if token.type == "fence"]


def run_snippet(out, monkeypatch):
    (code,) = snippets_in(out)
    monkeypatch.chdir(out)
    exec(code, names := {})
    return names["model"]


def edited(source, folder, **settings):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(config_of(source) | settings))
    return folder


@pytest.mark.parametrize("options", [{}, {"dialect": "fp8"}, {"scheme": "nvfp4"}], ids=str)
def test_the_snippet_loads_the_model_and_the_verdicts_are_checks(
    llama, tmp_path, monkeypatch, options
):
    out = checkpoint.quantize(llama, tmp_path / "secret-project", **options).out
    assert verdicts_in(out) == checkpoint.check(out).verdicts
    assert verdicts_in(out).keys() == {"transformers", "vllm"}
    assert not re.search(f"secret|{tmp_path.parent.name}|Measured", card_of(out))
    models.logits(model := run_snippet(out, monkeypatch))  # the first call widens the weights
    wide = checkpoint.dequantize(out, tmp_path / "wide").out
    meant = tensors_in(wide) if "scheme" in options else dequantized(out)
    for each in model, run_snippet(wide, monkeypatch):
        assert all(torch.equal(each.get_parameter(name), x) for name, x in meant.items())


def test_a_sentence_model_is_loaded_by_its_own_library(bert, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    (original := SentenceTransformer(str(bert))).save(str(tmp_path / "in"), create_model_card=False)
    out = checkpoint.quantize(with_card(tmp_path / "in"), tmp_path / "out").out
    model = run_snippet(out, monkeypatch)
    ours, theirs = (x.encode("Light is", convert_to_tensor=True) for x in (model, original))
    assert torch.cosine_similarity(ours.float(), theirs.float(), 0) > 0.99


def test_the_configs_text_does_not_become_code(llama, tmp_path):
    source = edited(llama, tmp_path / "in", architectures=["LlamaForCausalLM; print('mine')"])
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert "mine" not in card_of(out)
    assert verdicts_in(out) == checkpoint.check(out).verdicts


def test_an_unknown_model_is_unverified_and_has_no_snippet(llama, tmp_path):
    source = edited(llama, tmp_path / "in", model_type="novel", architectures=["NovelForCausalLM"])
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert verdicts_in(out) == {"transformers": "unverified", "vllm": "unverified"}
    assert not snippets_in(out)


def test_a_forced_result_is_not_said_to_load(llama, tmp_path):
    source, tensors = edited(llama, tmp_path / "in"), tensors_in(llama)
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    out = checkpoint.quantize(source, tmp_path / "out", force=True).out
    assert not checkpoint.check(out).ok
    assert set(verdicts_in(out).values()) == {"unverified"}
    assert not snippets_in(out)


def test_a_converted_card_counts_faults_in_the_scales(llama, tmp_path):
    source = checkpoint.quantize(llama, tmp_path / "in", scheme="nvfp4").out
    tensors = tensors_in(source)
    tensors["model.layers.0.self_attn.k_proj.weight_global_scale"] *= 2
    save_file(tensors, source / "model.safetensors")
    out = checkpoint.convert(source, tmp_path / "out", dialect="compressed-tensors").out
    assert verdicts_in(out) == checkpoint.check(out).verdicts
    assert verdicts_in(out) == {"transformers": "loads", "vllm": "fails"}


def test_the_figure_is_calibrations_and_no_later_card_keeps_it(llama, text, tmp_path):
    found = calibrate(llama, tmp_path / "a", text=text, scheme="block")
    pattern = (
        r"on (\d+) held-out tokens of the cal.* KL divergence is \*\*(.*)\*\*.* gives (\S+)\. "
    )
    figures = [*map(float, re.search(pattern, card_of(found.out)).groups())]
    assert figures == pytest.approx([64, found.divergence, found.plain_divergence], rel=0.005)
    assert "private" not in card_of(found.out)

    converted = checkpoint.convert(found.out, tmp_path / "b", dialect="fp8").out
    wide = checkpoint.dequantize(found.out, tmp_path / "c").out
    again = checkpoint.quantize(wide, tmp_path / "d").out
    assert card_of(again) == card_of(checkpoint.quantize(llama, tmp_path / "e").out)
    for out in found.out, converted, wide, again:
        assert card_of(out).count("by fp8kit") == len(snippets_in(out)) == 1
        assert ("Measured" in card_of(out)) == (out == found.out)
        assert card_of(out).endswith(f"again.\n\n{BODY}")
    assert verdicts_in(wide) == {"transformers": "loads"}


def test_an_encoders_figure_is_not_called_a_divergence(bert, text, tmp_path):
    found = calibrate(bert, tmp_path, text=text)
    assert f"relative squared error is **{found.divergence:.3g}**" in card_of(tmp_path)


def test_a_note_without_verdicts_is_replaced_too(llama, tmp_path):
    note = "> This is `a/b`, dequantized to bfloat16, by fp8kit 0.1.0.\n"
    note += "> The rest of this card is the source's, and its results were not measured again.\n\n"
    (edited(llama, tmp_path / "in") / "README.md").write_text(note + BODY)
    first = checkpoint.quantize(tmp_path / "in", tmp_path / "a").out
    assert card_of(first) == card_of(checkpoint.quantize(llama, tmp_path / "b").out)


@pytest.mark.parametrize("step", ["remove_store", "_remove_staging"])
def test_a_calibration_resumes_after_its_card_is_written(llama, text, tmp_path, monkeypatch, step):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Destination, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            calibrate(llama, tmp_path, text=text)
    written = {name: x for name, x in files_in(tmp_path).items() if not name.startswith(".")}
    card = card_of(tmp_path)
    assert "Measured" in card

    (tmp_path / "README.md").write_text(card + "An edit that must not be lost.\n")
    with pytest.raises(CheckpointError, match="already holds other files"):
        calibrate(llama, tmp_path, text=text)
    (tmp_path / "README.md").write_text(card)
    calibrate(llama, tmp_path, text=text)
    assert files_in(tmp_path) == written


def test_a_command_can_be_run_again(llama, tmp_path):
    checkpoint.quantize(llama, tmp_path)
    written = files_in(tmp_path)
    assert checkpoint.quantize(llama, tmp_path).resumed == 1
    assert files_in(tmp_path) == written


def test_later_cards_say_that_the_values_are_not_the_originals(llama, tmp_path):
    def headline(out):
        return next(token.content for token in parsed(out) if "by fp8kit" in token.content)

    front = "---\nbase_model: a/b\nbase_model_relation: quantized\n---\n"
    first = checkpoint.quantize(llama, tmp_path / "first", scheme="block").out
    (first / "README.md").write_text(front + card_of(first))
    converted = checkpoint.convert(first, tmp_path / "converted", dialect="fp8").out
    assert "below, quantized, and then converted" in headline(converted)

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(models.load(llama), config).save_pretrained(tmp_path / "adapter")
    merged = checkpoint.quantize(first, tmp_path / "merged", adapter=tmp_path / "adapter").out
    smaller = checkpoint.quantize(merged, tmp_path / "smaller", scheme="nvfp4").out
    wide = checkpoint.dequantize(smaller, tmp_path / "wide").out
    for out in merged, smaller, wide, checkpoint.convert(merged, tmp_path / "c", dialect="fp8").out:
        assert headline(out).count("merged with an adapter") == 1
        data = huggingface_hub.ModelCard.load(out / "README.md").data
        assert (data.base_model, data.base_model_relation) == ("a/b", "finetune")
    assert "already quantized" in headline(smaller)
    assert "already quantized" not in headline(first)
