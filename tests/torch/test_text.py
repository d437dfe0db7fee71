"""Files of records, and models that are no causal language model."""

import json
import threading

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
LINES = [line for line in (ROOT / "LICENSE").read_text().splitlines() if len(line) > 40][:36]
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
    text, threads = write_records(tmp_path / "a.jsonl", records), [threading.active_count()]
    note = lambda *_: threads.append(threading.active_count())  # noqa: E731
    found = calibrate(llama, tmp_path / "out", text=text, progress=note)
    assert max(threads) - threads[0] < len(set(map(len, LINES)))
    assert 2 / 3 < (found.tokens + found.held_out) / sum(len(f"-[user]{x}") for x in LINES) <= 1
    held_out = write_records(tmp_path / "b.jsonl", records[4::9])
    measured = evaluate(llama, text=held_out, against=found.out).schemes["checkpoint"].kl
    assert found.divergence == pytest.approx(measured, rel=1e-6)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', "line 2 of .* is not JSON"),
        ('{"prompt": "a"}', r"line 2 of .* has the keys \['prompt'\]"),
        ('{"text": null}', "has null as its content"),
        ('{"text": "a", "text_pair": "b"}', "only single texts"),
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


def test_all_of_a_tokenizers_special_tokens_are_there_once(tmp_path):
    source = save(tmp_path / "source", BERT, transformers.AutoModel)
    with_special_tokens(source, "</s> <s> $A <s> </s>")
    for text in "abc", "</s><s>abc<s></s>":
        path = write_records(tmp_path / "a.jsonl", [{"text": text}])
        assert evaluate(source, text=path, schemes="channel").tokens == 7


def test_a_classifier_is_measured_on_many_outputs(tmp_path):
    """This one has no padding token, and so takes no batch."""
    config = transformers.LlamaConfig(**SIZES)
    source = save(tmp_path / "source", config, transformers.AutoModelForSequenceClassification)
    found = evaluate(source, text=ROOT / "LICENSE", schemes="channel")
    assert found.tokens // found.window == 32
    (short := tmp_path / "short.txt").write_text("".join(LINES)[:300])
    with pytest.raises(ValueError, match="has 7, where at least 8"):
        evaluate(source, text=short, tokens=100)
    with pytest.raises(ValueError, match="where at least 72"):
        calibrate(source, tmp_path / "out", text=short)
    (short := tmp_path / "more.txt").write_text("".join(LINES)[: 72 * 16])
    assert calibrate(source, tmp_path / "out", text=short).held_out == 8 * 16


@torch.no_grad()
def test_where_transformers_leaves_activations_wide_its_figure_is_named(tmp_path):
    source, out = save(tmp_path / "t5", T5, transformers.AutoModelForSeq2SeqLM), tmp_path / "out"
    text = write_records(tmp_path / "a.jsonl", [{"text": LINES[0]}])
    # Or else transformers would round each widened weight to bfloat16.
    models.load(source, dtype=torch.float32).save_pretrained(source)
    fp8.checkpoint.quantize(source, out)
    for options in {"schemes": "channel"}, {"against": out}:
        assert "--weights-only gives its own" in evaluate(source, text=text, **options).advice
    found = evaluate(source, text=text, against=out, weights_only=True)
    assert "--weights-only" not in found.advice
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source)(LINES[0]).input_ids])
    pair = (models.load(x, dtype=torch.float32)(ids, labels=ids).logits for x in (source, out))
    assert found.schemes["checkpoint"].kl == pytest.approx(float(kl(*pair).mean()), rel=0.01)
