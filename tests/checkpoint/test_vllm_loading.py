"""Our verdicts and our table, against vLLM's own loading code. See `tools/vllm_survey`."""

import dataclasses
import os
from types import SimpleNamespace

import pytest

from fp8kit.checkpoint._checks import headers
from fp8kit.checkpoint._checks.loaders.vllm import LOADER
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._model.selection import Selection
from fp8kit.checkpoint._model.vllm import family_of, survey
from fp8kit.checkpoint._planning.from_options import Form, Request, plan_from_options
from fp8kit.checkpoint._results import verdict_of

from vllm_survey import forms, rehearsal, samples, table

pytestmark = pytest.mark.slow

ARCHITECTURES = [
    *("BertModel", "BertForSequenceClassification", "LlamaModel", "GteModel"),
    *(
        f"{name}ForCausalLM"
        for name in (
            *("Llama", "Mistral", "Mixtral", "Phi3", "Gemma2", "Gemma4", "Glm4Moe", "GptOss"),
            *("Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe", "MiniMaxM2", "GraniteMoe"),
            *("DeepseekV3", "DeepseekV32", "DeepseekV4", "GPTNeoX", "OPT", "Olmo2"),
        )
    ),
    *(
        f"{name}ForConditionalGeneration"
        for name in ("Blip2", "Gemma3", "Llama4", "Llava", "Mistral3", "Qwen2_5_VL", "Qwen3VLMoe")
    ),
]
# Their tiny models have a layer of less than one block, of which the rules say nothing.
RAGGED = ("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM")
SURVEYED_AGAIN = [
    "BertModel",
    "FalconH1ForCausalLM",  # its build fails for the sample's size, which must stay unknown
    "LlamaForCausalLM",
    "Qwen3MoeForCausalLM",
    "Mistral3ForConditionalGeneration",
]
USUAL = Form("channel", "compressed-tensors", "dynamic")
BLOCK = Form("block", "fp8", "dynamic")
DENSE_AND_EXPERTS = ["LlamaForCausalLM", "BertModel", "Qwen3MoeForCausalLM", "MixtralForCausalLM"]
# All that `quantize` and `calibrate` write in compressed-tensors.
EVERY_CHOICE = [
    Form(kind, "compressed-tensors", activations)
    for activations, kinds in {
        "dynamic": ("channel", "tensor", "block", "mxfp8", "mxfp4"),
        "static": ("channel", "tensor", "nvfp4"),
        "none": ("channel", "tensor", "block", "mxfp8", "nvfp4", "mxfp4"),
    }.items()
    for kind in kinds
]


@pytest.fixture(scope="module")
def vllm():
    if not (python := os.environ.get(rehearsal.VARIABLE)):
        pytest.skip(f"{rehearsal.VARIABLE} is not set: see tools/vllm_survey/environment.sh")
    with rehearsal.Vllm(python) as running:
        yield running


def assign(source, form, selection=None):
    """The layers, the tensors and the config of a result that has not been through the gate."""
    plan = plan_from_options(source, form, Request((form,), selection or Selection()))
    config = plan.source.config_with(form.writer.config(plan))
    return SimpleNamespace(layers=plan.layers, tensors=[*form.writer.tensors(plan)], config=config)


def variants(sample):
    """What `quantize` makes of a model, and last a result whose skip list has been emptied."""
    source = unstack(sample)
    usual = assign(source, USUAL)
    names = [name for name in usual.layers if name in source.tensors]
    attention = Selection(skip=[n for n in names if ".0." in n and "att" in n])
    others = Selection(
        skip=[n for n in names if ".1." in n and "att" not in n and "experts.1" not in n]
    )
    for label, choice, selection in [
        ("default", USUAL, Selection()),
        ("attention skipped", USUAL, attention),
        ("others skipped", USUAL, others),
        ("fp8", BLOCK, Selection()),
        ("fp8, attention skipped", BLOCK, attention),
        ("fp8, others skipped", BLOCK, others),
        ("fp8 tensor", Form("tensor", "fp8", "dynamic"), Selection()),
    ]:
        made = assign(source, choice, selection)
        yield label, list(made.tensors), made.config
    made = assign(source, USUAL, attention)
    made.config["quantization_config"]["ignore"] = ["lm_head"]
    yield "no skip list", list(made.tensors), made.config


def every_choice(sample):
    for choice in EVERY_CHOICE:
        made = assign(unstack(sample), choice)
        yield str(choice), list(made.tensors), made.config


def mixes(sample):
    """One scheme for the attention and another for the rest, and then the other way round."""
    source = unstack(sample)
    modules = [name.removesuffix(".weight") for name in assign(source, USUAL).layers]
    attention = [module for module in modules if "att" in module]
    for label, named in ("attention", attention), ("others", set(modules) - set(attention)):
        made = assign(source, USUAL._replace(mix=tuple((module, "tensor") for module in named)))
        yield label, list(made.tensors), made.config
    if sample.class_name in DENSE_AND_EXPERTS:
        for rest, kind in ("nvfp4", "channel"), ("mxfp4", "block"), ("channel", "nvfp4"):
            mix = tuple((module, kind) for module in attention)
            made = assign(source, USUAL._replace(scheme=rest, mix=mix))
            yield f"{kind} and {rest}", list(made.tensors), made.config


def float32_scales(sample):
    """Channel scales in float32 in a bfloat16 model, under each strategy of dynamic inputs."""
    for strategy in ("token", "tensor"):
        made = assign(unstack(sample), USUAL)
        (group,) = made.config["quantization_config"]["config_groups"].values()
        group["input_activations"]["strategy"] = strategy
        tensors = [
            tensor._replace(element="float32") if tensor.name.endswith("_scale") else tensor
            for tensor in made.tensors
        ]
        yield strategy, tensors, made.config | {"dtype": "bfloat16"}


def compared(vllm, sample, variants=variants):
    """For each variant: our verdict, our findings, and what went wrong in vLLM."""
    with vllm.architecture():
        original = vllm.load(sample.config, sample.tensors.values())
        assert not original.error
        for label, tensors, config in variants(sample):
            named = {tensor.name: tensor for tensor in tensors}
            made = dataclasses.replace(sample, tensors=named, config=config, shards={}, folder=None)
            findings = headers.review(parse(made), [LOADER])
            wrong = vllm.load(config, tensors).wrong(original)
            yield label, verdict_of(LOADER.name, findings), findings, wrong


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_verdicts_are_those_of_vllm(vllm, architecture, tmp_path):
    results = list(compared(vllm, samples.sample(architecture, tmp_path)))
    for label, verdict, findings, wrong in results:
        allowed = {"fails" if wrong else "loads"}
        if architecture in RAGGED and label.startswith("fp8"):
            allowed.add("unverified")
        assert verdict in allowed, (label, findings[:3], wrong)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_mixes_have_vllms_verdict(vllm, architecture, tmp_path):
    sample = samples.sample(architecture, tmp_path)
    for label, verdict, findings, wrong in list(compared(vllm, sample, mixes)):
        assert verdict == ("fails" if wrong else "loads"), (label, findings[:3], wrong)
        assert not (wrong and architecture in DENSE_AND_EXPERTS), (label, wrong)


@pytest.mark.parametrize("architecture", DENSE_AND_EXPERTS)
def test_every_scheme_has_vllms_verdict(vllm, architecture, tmp_path):
    sample = samples.sample(architecture, tmp_path)
    for label, verdict, findings, wrong in list(compared(vllm, sample, every_choice)):
        assert verdict == ("fails" if wrong else "loads"), (label, findings[:3], wrong)


@pytest.mark.parametrize("architecture", DENSE_AND_EXPERTS)
def test_channel_scales_in_float32(vllm, architecture, tmp_path):
    sample = samples.sample(architecture, tmp_path)
    results = compared(vllm, sample, float32_scales)
    found = {strategy: (verdict, bool(wrong)) for strategy, verdict, _, wrong in results}
    has_experts = any("experts" in name for name in sample.tensors)
    loads, fails = ("loads", False), ("fails", True)
    assert found == {"token": loads, "tensor": fails if has_experts else loads}


@pytest.mark.parametrize("architecture", DENSE_AND_EXPERTS)
def test_settings_for_transformers_change_nothing(vllm, architecture, tmp_path):
    sample = samples.sample(architecture, tmp_path)
    with vllm.architecture():
        for label, tensors, config in every_choice(sample):
            plain = {key: value for key, value in config.items() if key != "dtype"}
            settings = config["quantization_config"] | {"dequantize": True}
            mended = plain | {"dtype": "bfloat16", "quantization_config": settings}
            assert vllm.load(mended, tensors) == vllm.load(plain, tensors), label


def test_the_table_is_of_this_vllm(vllm):
    assert survey().version == vllm.version
    assert LOADER.version.startswith(vllm.version)
    assert survey().families == set(map(family_of, vllm.architectures))
    assert survey().forms == [str(form) for form in forms.FORMS]


@pytest.mark.parametrize("architecture", SURVEYED_AGAIN)
def test_the_table_is_up_to_date(vllm, architecture, tmp_path):
    (row,) = table.rows_of(vllm, [architecture], tmp_path, print)
    assert table.line_of(row) == survey().lines[architecture], "run tools/vllm_survey again"
