"""`loads` means that a model runs in each ordinary way, under each scheme and in each type."""

import itertools
import re
import shutil

import pytest

from fp8kit import checkpoint

from support import ordinary_ways, tiny
from support.checkpoints import config_of
from support.ordinary_ways import DTYPES
from support.tiny_classes import CLASSES

SCHEMES = ["channel", "tensor", "block", "mxfp8", "nvfp4", "mxfp4"]
# A class of each use, with the ways that must run on it.
USES = {
    "LlamaForCausalLM": "forward generate pipeline",
    "BertModel": "forward pipeline SentenceTransformer",
    "BertForSequenceClassification": "forward pipeline CrossEncoder",
    "BertForTokenClassification": "forward pipeline",
    "Qwen3ForSequenceClassification": "forward pipeline CrossEncoder",
    "T5ForConditionalGeneration": "forward generate",
    "WhisperForConditionalGeneration": "forward generate",
    "CLIPModel": "forward get_image_features get_text_features",
    "ViTForImageClassification": "forward",
}
QUICK = [("channel", "bfloat16"), ("nvfp4", "undeclared")]


def run(name, scheme, dtype, folder):
    """The ways in which the quantized model was found to run."""
    model = tiny.build(name)
    source = ordinary_ways.save(model, folder / "source", dtype)
    out = checkpoint.quantize(source, folder / "out", scheme=scheme).out
    report = checkpoint.check(out, loader="transformers")
    assert report.verdicts == {"transformers": "loads"}, report.findings
    wide = config_of(out)["dtype"]
    assert wide == dtype.replace("undeclared", "float32") or name in NEED_BFLOAT16
    plain = checkpoint.dequantize(out, folder / "plain", dtype=wide).out
    ran = ordinary_ways.assert_runs_like(type(model), out, plain)
    shutil.rmtree(folder)
    return ran


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow)
        for each in itertools.product(SCHEMES, DTYPES)
    ],
)
@pytest.mark.parametrize("name", USES)
def test_each_use(name, scheme, dtype, tmp_path):
    assert set(run(name, scheme, dtype, tmp_path)) >= set(USES[name].split())


# Their split layers need compressed-tensors' hook, which gives MX weights as bfloat16.
NEED_BFLOAT16 = (
    "HrmTextForCausalLM",
    "Molmo2ForConditionalGeneration",
    "UnlimitedOcrForConditionalGeneration",
)
# As a tiny plain model in float16, one raises and the other returns zeros.
NO_FLOAT16 = ("DeepseekV4ForCausalLM", "MobileViTForImageClassification")
# The limits of transformers for which a scheme may be refused, besides those of every scheme.
LIMITS = {
    "channel": "raises on a quantized|multiplies the scales in when the whole model is called",
    "tensor": "raises on a quantized|splits its rows",
    "block": "raises on a quantized|splits its rows|raises on experts with block scales",
    "mxfp8": "raises on a quantized|needs a multiple of 32 columns",
    "nvfp4": "raises on a quantized|for a packed one|drops the tensor scales of experts",
    "mxfp4": "raises on a quantized|for a packed one",
}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", CLASSES)
def test_every_class(name, scheme, tmp_path):
    """The types take turns, so that each class meets every type, and each scheme does."""
    dtype = DTYPES[(CLASSES.index(name) + SCHEMES.index(scheme)) % len(DTYPES)]
    dtype = "bfloat16" if dtype == "float16" and name in NO_FLOAT16 else dtype
    try:
        assert run(name, scheme, dtype, tmp_path)
    except checkpoint.CheckpointError as error:
        if not re.search(f"nothing to quantize|is a Conv1D|{LIMITS[scheme]}", str(error)):
            raise
        assert not (tmp_path / "out").exists()
