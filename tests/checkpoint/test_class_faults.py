"""Faults that are a class's own are real: forced past them, the model goes wrong."""

import pytest

from fp8kit import checkpoint

from support import ordinary_ways, real_loads, tiny
from support.checkpoints import edit_config

CT, FP8 = {"dialect": "compressed-tensors"}, {"dialect": "fp8"}


def forced(name, options, folder):
    """The class, and the codes of what `check` finds in its forced checkpoint."""
    model = tiny.build(name)
    model.save_pretrained(folder / "source")
    checkpoint.quantize(folder / "source", folder / "out", force=True, **options)
    if options.get("dialect") == "compressed-tensors":
        edit_config(folder / "out", dequantize=False)  # as other tools write it
    if options.get("scheme") != "mxfp4":
        real_loads.write_reference(folder / "source", folder / "out", folder / "plain")
    report = checkpoint.check(folder / "out", loader="transformers")
    return type(model), {
        (finding.code, report.verdicts["transformers"]) for finding in report.findings
    }


@pytest.mark.parametrize(
    ("name", "options", "code", "error"),
    [
        ("Dinov2ForImageClassification", CT, "split-layer", "one to many"),
        ("Dinov2ForImageClassification", FP8, "split-layer", "one to many"),
        ("Ernie4_5_VLMoeForConditionalGeneration", CT, "split-layer", "automatic conversion"),
        ("HrmTextForCausalLM", FP8, "split-layer", "one to many"),
        ("HrmTextForCausalLM", CT | {"skip": "gqkv_proj"}, "split-layer", "one to many"),
        ("HrmTextForCausalLM", CT | {"scheme": "tensor"}, "split-layer", ""),
        ("CTRLLMHeadModel", CT, "dtype-clash", "mixed dtype"),
        ("HYV4ForCausalLM", CT, "dtype-clash", "same dtype"),
        ("BlipForConditionalGeneration", CT, "bypassed-hook", "same dtype"),
        ("ErgoForCausalLM", FP8, "false-scale", ""),
    ],
)
def test_a_fault_is_real(name, options, code, error, tmp_path):
    kind, found = forced(name, options, tmp_path)
    assert (code, "fails") in found
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=error or None):
        real_loads.assert_loads_like(
            kind, tmp_path / "out", tmp_path / "plain", generate=tiny.generates(kind)
        )


@pytest.mark.parametrize(
    ("name", "error"),
    [("MambaForCausalLM", "no attribute 'weight'"), ("OlmoHybridForCausalLM", "conversion")],
)
def test_a_fault_of_packed_weights_is_real(name, error, tmp_path):
    kind, found = forced(name, CT | {"scheme": "mxfp4"}, tmp_path)
    assert ("packed-weight", "fails") in found
    with pytest.raises((AttributeError, RuntimeError), match=error):
        kind.from_pretrained(tmp_path / "out")


def test_features_that_no_form_gives(tmp_path):
    kind, found = forced("QianfanOCRForConditionalGeneration", CT, tmp_path)
    assert ("bypassed-hook", "fails") in found
    features = ordinary_ways.ways_of(kind)["get_image_features"]
    assert features(kind, tmp_path / "plain").any()
    with pytest.raises(RuntimeError, match="Float8"):
        features(kind, tmp_path / "out")


def test_a_weight_that_the_model_reads_is_unverified_for_a_gpu(tmp_path):
    kind, found = forced("MambaForCausalLM", FP8 | {"include": "dt_proj"}, tmp_path)
    assert found == {("unverified", "unverified")}
    expected = real_loads.assert_loads_like(kind, tmp_path / "out", tmp_path / "plain")
    with pytest.raises(RuntimeError, match="Float8"):
        real_loads.assert_runs_as_on_a_gpu(tmp_path / "out", expected)
