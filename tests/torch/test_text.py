"""Files of records, and models that are no causal language model."""

import json

import pytest
import tokenizers
import torch
import transformers

import fp8kit as fp8
from fp8kit.torch import calibrate, evaluate

from support import models
from support.checkpoints import dequantized
from support.language_models import save, save_tokenizer
from support.needs import ROOT

SIZES = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
LINES = [line for line in (ROOT / "LICENSE").read_text().splitlines() if len(line) > 40][:18]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def with_special_tokens(folder, template):
    """Have the tokenizer put tokens around a text, as `template` says."""
    save_tokenizer(folder, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = json.loads((folder / "tokenizer.json").read_text())
    processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    assert tokenizer.convert_tokens_to_ids(["<s>", "</s>"]) == [256, 257]
    words["post_processor"] = json.loads(processor.__getstate__())
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**SIZES))
    return with_special_tokens(folder, "<s> $A")


def write_records(path, records, end="\n", start=""):
    path.write_bytes((start + "".join(json.dumps(each) + end for each in records)).encode())
    return path


def original_and_rounded(source, out):
    fp8.checkpoint.quantize(source, out, weights_only=True)
    original, rounded = (models.load(source, dtype=torch.float32) for _ in range(2))
    names = dict(rounded.named_parameters())
    for name, weight in dequantized(out, torch.float32).items():
        names[name].data = weight.float()
    return original, rounded


def kl(p, q):
    p, q = (x.double().log_softmax(-1) for x in (p, q))
    return (p.exp() * (p - q)).sum(-1).flatten()


@torch.no_grad()
def test_each_record_is_read_as_the_model_would_be_given_it(llama, tmp_path):
    chat = [{"role": "user", "content": 'Привет!\n"x"'}, {"role": "assistant", "content": LINES[0]}]
    records = [{"messages": chat, "id": 1}, {"text": LINES[1]}, {"text": ""}, {"text": "\u2028é"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    sequences = [tokenizer.apply_chat_template(chat).input_ids]
    sequences += [tokenizer(text).input_ids for text in (LINES[1], "\u2028é")]
    pair = original_and_rounded(llama, tmp_path / "out")
    each = [kl(*(model(torch.tensor([ids])).logits for model in pair)) for ids in sequences]
    for name, end, start in ("a.jsonl", "\n", ""), ("b.JSONL", "\r\n\r\n", "\ufeff"):
        text = write_records(tmp_path / name, records, end, start)
        found = evaluate(llama, text=text, schemes="channel", weights_only=True)
        assert (found.tokens, found.truncated) == (sum(map(len, sequences)), False)
        assert found.schemes["channel"].kl == pytest.approx(float(torch.cat(each).mean()), rel=1e-3)


def test_calibration_takes_records_of_any_length(llama, tmp_path):
    records = [{"messages": [{"role": "user", "content": line}]} for line in LINES]
    found = calibrate(llama, tmp_path / "out", text=write_records(tmp_path / "a.jsonl", records))
    assert found.tokens + found.held_out == sum(len(f"-[user]{line}") for line in LINES)
    held_out = write_records(tmp_path / "b.jsonl", records[4::9])
    measured = evaluate(llama, text=held_out, against=found.out).schemes["checkpoint"].kl
    assert found.divergence == pytest.approx(measured, rel=1e-6)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', "line 2 of .* is not JSON"),
        ('{"prompt": "a"}', r"line 2 of .* has the keys \['prompt'\]"),
        ('{"text": 1}', "a string"),
        ('["a"]', "has a list"),
        ('{"messages": [{"from": "human"}]}', 'must be an object with "role"'),
    ],
)
def test_a_bad_record_is_named(llama, tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "fine"}}\n{line}\n')
    with pytest.raises(ValueError, match=cause):
        evaluate(llama, text=tmp_path / "a.jsonl")


def test_messages_need_a_chat_template(tmp_path):
    source = save(tmp_path / "base", transformers.LlamaConfig(**SIZES))
    text = write_records(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "a"}]}])
    with pytest.raises(ValueError, match="has no chat template"):
        evaluate(source, text=text)


BERT = transformers.BertConfig(**SIZES)
SCORER = transformers.BertConfig(**SIZES, num_labels=1)
T5 = transformers.T5Config(
    vocab_size=260, d_model=64, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
)


@pytest.mark.parametrize(
    ("config", "kind", "measure"),
    [
        (BERT, "AutoModel", "Squared error"),
        (BERT, "AutoModelForMaskedLM", "KL"),
        (BERT, "AutoModelForSequenceClassification", "KL"),
        (SCORER, "AutoModelForSequenceClassification", "Squared error"),
        (T5, "AutoModelForSeq2SeqLM", "KL"),
    ],
)
def test_encoders_and_seq2seq_models(tmp_path, config, kind, measure):
    source = save(tmp_path / "source", config, getattr(transformers, kind))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        with_special_tokens(source, "<s> $A </s>")
    )
    pair, found, expected = original_and_rounded(source, tmp_path / "out"), [], []
    for line in LINES:
        inputs = {"input_ids": (ids := torch.tensor([tokenizer(line).input_ids]))}
        inputs |= {"labels": ids} if config.is_encoder_decoder else {}
        for model, outputs in zip(pair, (expected, found), strict=True):
            output = model(**inputs)
            outputs.append(output.get("logits", output[0]).detach().flatten(0, -2))
    expected, found = torch.cat(expected), torch.cat(found)
    squares = (found - expected).square().sum() / expected.square().sum()
    wanted = float(kl(expected, found).mean() if measure == "KL" else squares)

    text = write_records(tmp_path / "a.jsonl", [{"text": line} for line in LINES])
    result = evaluate(source, text=text, schemes="channel", weights_only=True)
    cost = result.schemes["channel"]
    assert (result.measure, result.perplexity, cost.perplexity) == (measure, None, None)
    assert cost.kl == pytest.approx(wanted, rel=0.02)
    assert sum(layer.share for layer in result.layers.values()) == pytest.approx(1)
    assert evaluate(source, text=text, against=tmp_path / "out").schemes["checkpoint"] == cost
    with pytest.raises(ValueError, match="cannot sample text of its own: give it `text`"):
        evaluate(source)
