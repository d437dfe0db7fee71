"""`check` on llama.cpp, without llama.cpp. `test_llama_cpp_itself.py` runs every case in it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

from fp8kit import checkpoint
from fp8kit.checkpoint._checks.loaders.llama_cpp import CLASSES_RUN
from fp8kit.cli import _app

from support import llama_cpp_cases as cases
from support.checkpoints import config_of, edit_config, tensors_in


def write(folder, model=None, **form):
    original = cases.write_original(folder / "original", **model or {})
    (original / "tokenizer.json").write_text("{}")
    return cases.write_quantized(original, folder / "out", **form)


def judged(out):
    report = checkpoint.check(out, loader="llama.cpp")
    return report.verdicts["llama.cpp"], " ".join(finding.cause for finding in report.findings)


def assert_unverified(out, why):
    verdict, causes = judged(out)
    assert verdict == "unverified"
    assert why in causes


# One form for each outcome in each dialect, and one architecture of each kind.
FORMS = {(x.outcome, x.form.get("dialect"), x.form.get("modelopt")): x for x in cases.FORMS[::-1]}
SOME = [x for x in cases.ARCHITECTURES if x.model["model_type"] in ("qwen2", "olmo2")]


@pytest.mark.parametrize("case", [*FORMS.values(), *SOME], ids=str)
def test_what_was_seen_in_llama_cpp(tmp_path, case):
    cases.assert_verdict(case, write(tmp_path, case.model, **case.form))


def test_the_rules_name_just_the_classes_that_are_run():
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert {names[model_type] for model_type in cases.MODEL_TYPES} == set(CLASSES_RUN)


@pytest.mark.parametrize(
    ("model", "form", "why"),
    [
        ({"model_type": "olmo"}, {}, "not run on OlmoForCausalLM"),
        ({"model_type": "qwen3", "attention_bias": True}, {}, "with biases"),
        ({"model_type": "qwen2"}, {"skip": "mlp", "include": "lm_head"}, "NVFP4 in this layer"),
    ],
    ids=str,
)
def test_a_model_that_was_not_run_is_unverified(tmp_path, model, form, why):
    assert_unverified(write(tmp_path, model, **form), why)


@pytest.mark.parametrize(
    ("form", "changes", "why"),
    [
        ({}, {"format": "dense"}, "the format 'dense'"),
        ({"attention": "channel"}, {"format": "float-quantized"}, "the format 'float-quantized'"),
        ({"modelopt": True}, {"quant_method": "modelopt_fp4"}, "does not name both"),
        ({"modelopt": True}, {"quant_algo": "w4a16_nvfp4"}, "the quant_algo"),
        ({"dialect": "fp8", "scheme": "mxfp8"}, {"weight_block_size": None}, "without a weight_b"),
    ],
    ids=str,
)
def test_a_setting_that_was_not_run_is_unverified(tmp_path, form, changes, why):
    edit_config(out := write(tmp_path, **form), **changes)
    assert_unverified(out, why)


def test_tensors_that_were_not_run_are_unverified(tmp_path):
    out = write(tmp_path, scheme="channel", cache=True)
    stored = tensors_in(out)
    renamed = {name.replace(".k_scale", ".k_proj.k_scale"): x for name, x in stored.items()}
    save_file(renamed, out / "model.safetensors")
    assert_unverified(out, "a cache's scale of this name")
    name = "model.layers.0.mlp.up_proj.weight"
    save_file(stored | {name: stored[name].to(torch.float8_e5m2)}, out / "model.safetensors")
    assert_unverified(out, "e5m2 weights")


def test_a_dialect_without_rules_is_unverified(tmp_path):
    out = write(tmp_path, scheme="channel")
    config = config_of(out) | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    (out / "config.json").write_text(json.dumps(config))
    assert_unverified(out, "this form (fbgemm)")


def test_the_converter_needs_a_folder_with_a_tokenizer(tmp_path):
    out = write(tmp_path)
    assert judged(tmp_path / "original") == judged(out) == ("loads", "")
    (out / "tokenizer.json").unlink()
    assert judged(out) == (
        "fails",
        "llama.cpp needs the model's tokenizer, and the folder has none",
    )
    alone = checkpoint.quantize(tmp_path / "original", tmp_path / "a.safetensors", force=True).out
    assert judged(alone)[0] == "fails"


def test_it_is_judged_only_when_asked_for(tmp_path):
    original = cases.write_original(tmp_path / "original", "qwen2")
    (original / "tokenizer.json").write_text("{}")
    summary = checkpoint.quantize(original, tmp_path / "out", scheme="nvfp4")
    assert "llama.cpp" not in str(summary.warnings) + str(checkpoint.check(summary.out))
    done = CliRunner().invoke(_app, ["check", str(summary.out), "--loader", "llama.cpp"])
    assert done.exit_code == 1
    assert "llama.cpp: fails" in done.output
    assert "--scheme channel" in done.output
