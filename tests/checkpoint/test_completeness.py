"""An incomplete model is refused without transformers, and a complete one never is."""

import dataclasses
import itertools
import json
import re
import statistics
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
from fp8kit.checkpoint._model.architecture import TABLE, table_entry
from fp8kit.checkpoint._model.missing import missing_tensors

import survey as survey_tool
from support import models, tiny
from support.checkpoints import TOY, config_of, llama_tensors, tensors_in, write_llama, write_model
from support.tiny_classes import CLASSES, SPREAD

LAYER = "model.layers.1"
# Codecs of convolutions under weight norm, and models whose renames the table cannot follow.
NEED_A_REHEARSAL = ("encodec", "wavtokenizer_encoder", "inkling2_loop", "inkling2_loop_text")
# Classes that the table lacks, or for which it has not found the setting that counts the layers.
UNCOUNTED = """
    AlbertForMaskedLM AyaVisionForConditionalGeneration BitForImageClassification
    ConvNextForImageClassification ConvNextV2ForImageClassification DbrxForCausalLM
    FunnelForMaskedLM HrmTextForCausalLM Inkling2ForCausalLM Inkling2ForConditionalGeneration
    Inkling2LoopForCausalLM Inkling2LoopForConditionalGeneration LEDForConditionalGeneration
    LevitForImageClassification Lfm2MoeForCausalLM MobileNetV1ForImageClassification
    MobileNetV2ForImageClassification MobileViTForImageClassification
    MobileViTV2ForImageClassification OmniASRForConditionalGeneration
    PPLCNetForImageClassification RegNetForImageClassification ResNetForImageClassification
    SegformerForImageClassification SwiftFormerForImageClassification
    TextNetForImageClassification Zamba2ForCausalLM
"""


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


def test_a_layer_unlike_the_others_in_a_model_of_unknown_class(tmp_path):
    whole = write_model(tmp_path / "whole", llama_tensors(layers=6), TOY)
    with pytest.raises(checkpoint.CheckpointError, match=rf"{LAYER}\.mlp\.up_proj\.weight: the"):
        checkpoint.quantize(
            without(whole, f"{LAYER}.mlp.up_proj", tmp_path / "in"), tmp_path / "out"
        )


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


@pytest.mark.parametrize("name", EVERY_CLASS)
def test_a_lost_last_layer_is_noticed(name):
    source = as_saved(getattr(transformers, name), small_config(name))[0]
    layers = [found for n in source.tensors if (found := re.match(r"(.*?\.)(\d+)\.", n))]
    run = statistics.mode(found[1] for found in layers)
    last = f"{run}{max(int(found[2]) for found in layers if found[1] == run)}."
    rest = {n: x for n, x in source.tensors.items() if not n.startswith(last)}
    assert missing_tensors(source, rest) or name in UNCOUNTED.split()


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("Qwen3MoeForCausalLM", "layers.0.mlp."),
        ("T5ForConditionalGeneration", "decoder.block."),
        ("LlavaForConditionalGeneration", "multi_modal_projector"),
    ],
)
def test_a_lost_module_is_noticed(name, part):
    source = as_saved(getattr(transformers, name), small_config(name))[0]
    assert missing_tensors(source, {n: x for n, x in source.tensors.items() if part not in n})


@pytest.mark.parametrize("decoder", ["trocr", "gpt2", "bert", "mbart"])
def test_a_part_of_another_type_may_tie_its_head(decoder):
    settings = {"is_decoder": True, "add_cross_attention": True, "num_hidden_layers": 2}
    config = transformers.VisionEncoderDecoderConfig(
        encoder=small_config("ViTModel").to_dict(),
        decoder=transformers.AutoConfig.for_model(decoder, **settings).to_dict(),
    )
    source = as_saved(transformers.VisionEncoderDecoderModel, config)[0]
    assert missing_tensors(source, source.tensors) == []


def test_what_only_a_rehearsal_finds_is_refused_too(tmp_path):
    whole = write_llama(tmp_path / "whole")
    source = write_model(tmp_path / "in", tensors_in(whole), config_of(whole) | {"mlp_bias": True})
    with pytest.raises(checkpoint.CheckpointError, match=r"bias and 5 more: .* finds no tensor"):
        checkpoint.quantize(source, tmp_path / "out", rehearse=True)


@pytest.mark.parametrize("name", SPREAD[:12])
def test_nearly_every_lost_tensor_is_noticed(name):
    """A tensor that only some layers have under some configs may be lost unnoticed."""
    source, parameters = as_saved(getattr(transformers, name), small_config(name))
    rests = ({n: x for n, x in source.tensors.items() if n != lost} for lost in parameters)
    noticed = [bool(missing_tensors(source, rest)) for rest in rests]
    assert sum(noticed) >= 0.9 * len(noticed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", [k for k, v in json.loads(TABLE.read_text()).items() if "classes" in v]
)
def test_every_architecture_in_the_table(model_type):
    """Its last class is complete as it is built by default, and is not once it loses a matrix."""
    kind = getattr(transformers, list(table_entry(model_type)["classes"])[-1])
    with survey.quietly():
        config = transformers.CONFIG_MAPPING[model_type]()
        try:
            source, parameters = as_saved(kind, config)
        except TypeError:  # the default config leaves a size open
            source, parameters = as_saved(kind, survey_tool.with_all_sizes(config))
    assert missing_tensors(source, source.tensors) == []
    lost = [name for name in parameters if len(source.tensors[name].shape) > 1]
    rests = (
        {n: x for n, x in source.tensors.items() if n != each} for each in lost[len(lost) // 2 :]
    )
    is_noticed = any(missing_tensors(source, rest) for rest in itertools.islice(rests, 3))
    assert is_noticed or model_type in NEED_A_REHEARSAL
