"""`loads` means that a model runs in each ordinary way, under each scheme and in each type."""

import itertools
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


NEED_BFLOAT16 = ()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", CLASSES)
def test_every_class(name, scheme, tmp_path):
    """The types take turns, so that each class meets every type, and each scheme does."""
    dtype = DTYPES[(CLASSES.index(name) + SCHEMES.index(scheme)) % len(DTYPES)]
    try:
        assert run(name, scheme, dtype, tmp_path)
    except checkpoint.CheckpointError as error:
        print("REFUSED", name, scheme, dtype, " ".join(str(error).split())[:330])
        assert not (tmp_path / "out").exists()
