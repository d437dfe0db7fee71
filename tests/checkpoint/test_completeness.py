"""An incomplete model is refused without transformers, and a complete one never is."""

import dataclasses
import json
import sys

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

import fp8kit.torch
from fp8kit import checkpoint
from fp8kit.checkpoint._files import Source, planned
from fp8kit.checkpoint._model import survey
from fp8kit.checkpoint._model.architecture import TABLE
from fp8kit.checkpoint._model.missing import missing_tensors

from support import models, tiny
from support.checkpoints import config_of, tensors_in, write_llama, write_model
from support.tiny_classes import CLASSES, SPREAD

LAYER = "model.layers.1"


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def without(folder, part, out):
    tensors = {name: x for name, x in tensors_in(folder).items() if part not in name}
    assert len(tensors) < len(tensors_in(folder))
    return write_model(out, tensors, config_of(folder))


@pytest.mark.parametrize(
    "part",
    [
        *(f"{LAYER}.{end}" for end in ("self_attn.v_proj", "mlp.gate_proj", "input_layernorm", "")),
        *("model.layers.0.", "model.norm", "embed_tokens", "lm_head"),
    ],
)
def test_every_command_refuses_an_incomplete_model(part, tmp_path, no_transformers):
    whole = write_llama(tmp_path / "whole")
    source, out = without(whole, part, tmp_path / "source"), tmp_path / "out"
    with pytest.raises(checkpoint.CheckpointError, match=f"{part}.* the files do not"):
        checkpoint.quantize(source, out)
    assert not out.exists()
    forced = checkpoint.quantize(source, tmp_path / "forced", force=True).out
    assert set(checkpoint.check(forced).verdicts.values()) == {"fails"}
    with pytest.raises(checkpoint.CheckpointError, match=part):
        checkpoint.convert(forced, out, dialect="compressed-tensors")
    with pytest.raises(checkpoint.CheckpointError, match=part):
        checkpoint.dequantize(forced, out)
    assert checkpoint.dequantize(forced, out, force=True).warnings[0].code == "missing-weight"


def test_a_stale_entry_of_an_index_does_no_harm(tmp_path, no_transformers):
    source = write_llama(tmp_path / "source", shards=2)
    index = json.loads((source / "model.safetensors.index.json").read_text())
    index["weight_map"][f"{LAYER}.self_attn.rotary_emb.inv_freq"] = min(
        index["weight_map"].values()
    )
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert checkpoint.quantize(source, tmp_path / "out").warnings == ()


def test_a_tagger_may_keep_its_unused_pooler(tmp_path, monkeypatch):
    model = tiny.build("BertForTokenClassification")
    model.bert.pooler = transformers.models.bert.modeling_bert.BertPooler(model.config).bfloat16()
    model.save_pretrained(tmp_path / "source")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        summary = checkpoint.quantize(tmp_path / "source", tmp_path / "out")
        assert summary.skipped["bert.pooler.dense.weight"] == "unused by this class"
        assert checkpoint.check(summary.out).verdicts["transformers"] == "loads"
    assert checkpoint.check(summary.out, rehearse=True).verdicts["transformers"] == "loads"
    wanted = models.logits(model).float()
    assert (models.logits(fp8kit.torch.load(summary.out)) - wanted).norm() < 0.1 * wanted.norm()


def test_an_encoder_may_be_saved_without_the_head_that_its_config_names(tmp_path):
    """As all-mpnet-base-v2 is."""
    tiny.build("MPNetForMaskedLM").base_model.save_pretrained(tmp_path / "base")
    config = config_of(tmp_path / "base") | {"architectures": ["MPNetForMaskedLM"]}
    source = write_model(tmp_path / "source", tensors_in(tmp_path / "base"), config)
    assert checkpoint.quantize(source, tmp_path / "out").changed


def test_a_model_that_was_saved_with_its_amax_histories(tmp_path):
    model = tiny.build("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "plain")
    fp8kit.torch.convert(model, "delayed", skip="lm_head", persistent=True)
    model.save_pretrained(tmp_path / "trained")
    assert any("amax_history" in name for name in tensors_in(tmp_path / "trained"))
    plain, trained = (
        checkpoint.quantize(tmp_path / name, tmp_path / f"{name}-fp8").out / "model.safetensors"
        for name in ("plain", "trained")
    )
    assert plain.read_bytes() == trained.read_bytes()


def as_saved(kind, config):
    """The headers that transformers would save, and the names of the parameters among them."""
    with torch.device("meta"):
        model = kind(config)
    state = remove_tied_weights_from_state_dict(model.state_dict(), model)
    stored = revert_weight_conversion(model, state)
    buffers = {id(state[name]) for name, _ in model.named_buffers() if name in state}
    tensors = {name: planned(name, "float32", tuple(x.shape)) for name, x in stored.items()}
    settings = json.loads(config.to_json_string(use_diff=False)) | {
        "architectures": [kind.__name__]
    }
    source = Source(TABLE.parent, tensors, settings)
    return source, [name for name, x in stored.items() if id(x) not in buffers]


def small_config(name, **changes):
    kind = getattr(transformers, name).config_class
    return kind(**tiny.settings(kind(), tiny.OVERRIDES.get(name, {})) | changes)


EVERY_CLASS = [pytest.param(n, marks=() if n in SPREAD[::4] else pytest.mark.slow) for n in CLASSES]


@pytest.mark.parametrize("name", EVERY_CLASS)
def test_no_setting_makes_a_complete_model_seem_incomplete(name):
    kind, usual = getattr(transformers, name), small_config(name)
    fields = (field.name for field in dataclasses.fields(usual))
    flips = [{k: not v} for k in fields if type(v := vars(usual).get(k)) is bool]
    for change in [{}, *flips]:
        try:
            with survey.quietly():
                source = as_saved(kind, small_config(name, **change))[0]
        except Exception:  # the class refuses this setting
            assert change
        else:
            assert missing_tensors(source, source.tensors) == [], change


@pytest.mark.parametrize("name", SPREAD[:12])
def test_nearly_every_lost_tensor_is_noticed(name):
    """A tensor that only some layers have under some configs may be lost unnoticed."""
    source, parameters = as_saved(getattr(transformers, name), small_config(name))
    rests = ({n: x for n, x in source.tensors.items() if n != lost} for lost in parameters)
    noticed = [bool(missing_tensors(source, rest)) for rest in rests]
    assert sum(noticed) >= 0.9 * len(noticed)
