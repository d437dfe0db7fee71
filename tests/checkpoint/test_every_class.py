"""Tiny models of most classes of transformers are quantized, checked, and then really loaded."""

import shutil

import pytest
import torch
import transformers

from fp8kit import checkpoint
from fp8kit.checkpoint._model.architecture import table_entry

from support import real_loads, tiny
from support.tiny_classes import CLASSES, SPREAD

# The classes that `quantize` refuses, by the words of its reason. All others must work.
REFUSED = {
    # Convolutions throughout, or in I-BERT layers of its own that are no Linear.
    "nothing to quantize": """
        BitForImageClassification IBertForMaskedLM MobileNetV1ForImageClassification
        MobileNetV2ForImageClassification MobileViTV2ForImageClassification
        PPLCNetForImageClassification PoolFormerForImageClassification RegNetForImageClassification
        ResNetForImageClassification TextNetForImageClassification
    """,
    "is a Conv1D": "GPT2LMHeadModel ImageGPTForImageClassification OpenAIGPTLMHeadModel",
    # transformers raises on these in every dialect, whichever layers are quantized.
    "raises on a quantized": """
        Dinov2ForImageClassification Dinov2WithRegistersForImageClassification
        Ernie4_5_VLMoeForConditionalGeneration Tipsv2Model
    """,
    # These load only with their weights left narrow, and get_image_features() never widens them.
    "get_image_features|raises on a quantized": """
        Molmo3ForConditionalGeneration QianfanOCRForConditionalGeneration
    """,
}
REFUSED_IN_FP8 = {
    "no FP8 form of its class": "FalconForCausalLM",
    "takes it for a weight's scale": """
        ErgoForCausalLM Gemma4ForCausalLM Gemma4ForConditionalGeneration
    """,
    "on a GPU raises": "DbrxForCausalLM",
    "on a GPU finds no tensor": """
        Inkling2ForCausalLM Inkling2ForConditionalGeneration Inkling2LoopForCausalLM
        Inkling2LoopForConditionalGeneration
    """,
    "raises on a quantized": """
        HrmTextForCausalLM Molmo2ForConditionalGeneration UnlimitedOcrForConditionalGeneration
    """,
}


def reason_for(name, refused):
    return next((reason for reason, names in refused.items() if name in names.split()), None)


@pytest.mark.heavy
def test_each_class_has_a_model_type_of_its_own_that_the_shipped_table_names():
    types = {getattr(transformers, name).config_class.model_type for name in CLASSES}
    assert len(types) == len(CLASSES)
    assert [kind for kind in types if table_entry(kind) is None] == []


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in SPREAD else pytest.mark.slow) for n in CLASSES],
)
def original(request, tmp_path_factory):
    """A class, and the folder of its tiny model."""
    folder, model = tmp_path_factory.mktemp(request.param), tiny.build(request.param)
    model.save_pretrained(folder)
    yield type(model), folder
    shutil.rmtree(folder)


def options_for(way, source, out):
    if way == "skip":
        layers = checkpoint.quantize(source, out, dry_run=True).changed
        return {"skip": layers[len(layers) // 2]}
    if way == "fp8":
        try:
            checkpoint.quantize(source, out, dialect="fp8", dry_run=True)
        except checkpoint.CheckpointError as refusal:
            if "is not a multiple of 128" in str(refusal):
                return {"dialect": "fp8", "scheme": "tensor"}
        return {"dialect": "fp8"}
    return {}


@pytest.mark.parametrize("way", ["default", pytest.param("skip", marks=pytest.mark.slow), "fp8"])
def test_what_is_written_loads(original, way, tmp_path):
    (kind, source), out = original, tmp_path / "out"
    reason = reason_for(kind.__name__, REFUSED)
    if way == "fp8":
        reason = reason or reason_for(kind.__name__, REFUSED_IN_FP8)
    if way == "skip" and kind.__name__ == "SqueezeBertForMaskedLM":  # it has one Linear
        reason = "nothing to quantize"
    if reason:
        with pytest.raises(checkpoint.CheckpointError, match=reason):
            checkpoint.quantize(source, out, **options_for(way, source, out))
        return
    options = options_for(way, source, out)
    summary = checkpoint.quantize(source, out, **options)
    assert options.get("skip") not in summary.changed
    report = checkpoint.check(out, loader="transformers")
    assert report.verdicts == {"transformers": "loads"}, report.findings

    reference = real_loads.write_reference(source, out, tmp_path / "plain")
    expected = real_loads.assert_loads_like(kind, out, reference, generate=tiny.generates(kind))
    if kind.config_class in transformers.MODEL_MAPPING:
        real_loads.assert_loads_like(transformers.AutoModel, out, reference)
    if way == "fp8":
        real_loads.assert_runs_as_on_a_gpu(out, expected)
    if way == "default":
        reference = real_loads.write_reference(source, out, tmp_path / "exact", torch.float32)
        real_loads.assert_fp8kit_runs(kind, out, reference)
    shutil.rmtree(tmp_path)
