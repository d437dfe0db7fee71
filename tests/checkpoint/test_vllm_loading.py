"""Our verdicts and our table, against vLLM's own loading code. See `tools/vllm_survey`."""

import dataclasses
import os

import pytest

from fp8kit.checkpoint._check import _verdict
from fp8kit.checkpoint._checks import headers
from fp8kit.checkpoint._checks.loaders.vllm import LOADER
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._model.vllm import family_of, survey
from fp8kit.checkpoint._writing.assignment import Choice, Wishes, assign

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
    "LlamaForCausalLM",
    "Qwen3MoeForCausalLM",
    "Mistral3ForConditionalGeneration",
]
USUAL = Choice("channel", "compressed-tensors", "dynamic")
BLOCK = Choice("block", "fp8", "dynamic")


@pytest.fixture(scope="module")
def vllm():
    if not (python := os.environ.get(rehearsal.VARIABLE)):
        pytest.skip(f"{rehearsal.VARIABLE} is not set: see tools/vllm_survey/environment.sh")
    with rehearsal.Vllm(python) as running:
        yield running


def variants(sample):
    """What `quantize` makes of a model, and last a result whose skip list has been emptied."""
    source = unstack(sample)
    usual = assign(source, USUAL)
    names = [name for name in usual.layers if name in source.tensors]
    attention = Wishes(skip=[n for n in names if ".0." in n and "att" in n])
    others = Wishes(
        skip=[n for n in names if ".1." in n and "att" not in n and "experts.1" not in n]
    )
    for label, choice, wishes in [
        ("default", USUAL, Wishes()),
        ("attention skipped", USUAL, attention),
        ("others skipped", USUAL, others),
        ("fp8", BLOCK, Wishes()),
        ("fp8, attention skipped", BLOCK, attention),
        ("fp8, others skipped", BLOCK, others),
        ("fp8 tensor", Choice("tensor", "fp8", "dynamic"), Wishes()),
    ]:
        made = assign(source, choice, wishes)
        yield label, list(made.tensors), made.config
    made = assign(source, USUAL, attention)
    made.config["quantization_config"]["ignore"] = ["lm_head"]
    yield "no skip list", list(made.tensors), made.config


def compared(vllm, sample):
    """For each variant: our verdict, our findings, and what went wrong in vLLM."""
    with vllm.architecture():
        original = vllm.load(sample.config, sample.tensors.values())
        assert not original.error
        for label, tensors, config in variants(sample):
            named = {tensor.name: tensor for tensor in tensors}
            made = dataclasses.replace(sample, tensors=named, config=config, shards={}, folder=None)
            findings = headers.review(parse(made), [LOADER])
            wrong = vllm.load(config, tensors).wrong(original)
            yield label, _verdict(LOADER.name, findings), findings, wrong


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_verdicts_are_those_of_vllm(vllm, architecture, tmp_path):
    results = list(compared(vllm, samples.sample(architecture, tmp_path)))
    for label, verdict, findings, wrong in results:
        allowed = {"fails" if wrong else "loads"}
        if architecture in RAGGED and label.startswith("fp8"):
            allowed.add("unverified")
        assert verdict in allowed, (label, findings[:3], wrong)


def test_the_table_is_of_this_vllm(vllm):
    assert survey().version == vllm.version
    assert LOADER.version.startswith(vllm.version)
    assert survey().families == set(map(family_of, vllm.architectures))
    assert survey().forms == [str(form) for form in forms.FORMS]


@pytest.mark.parametrize("architecture", SURVEYED_AGAIN)
def test_the_table_is_up_to_date(vllm, architecture, tmp_path):
    (row,) = table.rows_of(vllm, [architecture], tmp_path, print)
    assert table.line_of(row) == survey().lines[architecture], "run tools/vllm_survey again"
