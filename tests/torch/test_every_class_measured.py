"""Tiny models of most classes of transformers: figures are those of the model that `load` gives."""

import re

import pytest
import torch
import transformers

from fp8kit import checkpoint
from fp8kit.checkpoint import CheckpointError
from fp8kit.torch import calibrate, evaluate, load

from support import tiny
from support.language_models import save_tokenizer
from support.needs import ROOT
from support.tiny_classes import CLASSES

# Rescaled weights, experts that are taken apart, tied embeddings, and weights that are split.
QUICK = [
    "RwkvForCausalLM",
    "Llama4ForCausalLM",
    "T5ForConditionalGeneration",
    "NomicBertForMaskedLM",
]
REFUSALS = "nothing to quantize|would not load|on text alone|runs a model on text"
WINDOW = " ".join((ROOT / "LICENSE").read_text().split())[:32]


def reads_text(name):
    return getattr(transformers, name).main_input_name == "input_ids"


@torch.no_grad()
def divergence(source, out, ids):
    def outputs(model):
        inputs = {"input_ids": ids}
        if model.config.is_encoder_decoder:
            start = getattr(model.config, "decoder_start_token_id", None)
            shifted = ids if start is None else torch.tensor([[start, *ids[0, :-1]]])
            inputs["decoder_input_ids"] = shifted
        return model(**inputs).logits.double().log_softmax(-1)

    kind = getattr(transformers, source.name)
    p, q = map(
        outputs, (kind.from_pretrained(source, dtype="float32"), load(out, activations=True))
    )
    return float(torch.where(p.isfinite(), p.exp() * (p - q), 0).sum(-1).mean())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in CLASSES]
)
def test_figures(name, tmp_path):
    source, text, one = tmp_path / name, tmp_path / "text.jsonl", tmp_path / "one.jsonl"
    tiny.build(name).save_pretrained(source)
    save_tokenizer(source)
    records = 32 if "Classification" in name else 1  # these give one output for each
    one.write_text(f'{{"text": "{WINDOW}"}}\n' * records)
    text.write_text(one.read_text() * 18)
    if not reads_text(name):
        with pytest.raises(CheckpointError, match="runs a model on text"):
            evaluate(source, text=one)
        return
    try:
        checkpoint.quantize(source, tmp_path / "plain", scheme="channel")
        planned = evaluate(source, text=one, schemes="channel")
        found = calibrate(source, tmp_path / "static", text=text, static=True)
    except CheckpointError as error:
        if name in QUICK or not re.search(REFUSALS, str(error)):
            raise
        return
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source)(WINDOW).input_ids])
    assert planned.tokens == ids.numel() * records
    for out, kl in ("plain", planned.schemes["channel"].kl), ("static", found.divergence):
        assert kl == pytest.approx(divergence(source, tmp_path / out, ids), rel=0.02, abs=1e-7)
    if planned.schemes["channel"].kl > 1e-30:  # some tiny models ignore their quantized layers
        assert sum(layer.share for layer in planned.layers.values()) == pytest.approx(1)
