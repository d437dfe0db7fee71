"""Each loader's verdict, and the rehearsal that settles it."""

import json
import subprocess
import sys

import pytest
import torch

from fp8kit import checkpoint
from fp8kit.checkpoint._model import architecture

from support import models
from support.checkpoints import (
    config_of,
    edit_config,
    llama_tensors,
    tensors_in,
    write_llama,
    write_model,
)
from support.commands import command

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", layers=1)


@pytest.fixture
def good(source, tmp_path):
    return checkpoint.quantize(source, tmp_path / "good").out


def verdict(folder, loader="transformers", **options):
    return checkpoint.check(folder, loader=loader, **options).verdicts[loader]


def test_loads_and_fails(good):
    assert checkpoint.check(good).verdicts == {"transformers": "loads", "vllm": "loads"}
    assert checkpoint.check(good, rehearse=True).findings == ()
    assert checkpoint.check(good, loader="comfyui").verdicts == {"comfyui": "fails"}
    edit_config(good, ignore=[])
    done = command("check", good, "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["verdicts"] == {"transformers": "fails", "vllm": "fails"}


def test_an_adapter_without_its_weights_fails(good):
    (good / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert verdict(good) == "fails"
    with pytest.raises(OSError, match="adapter"):
        models.load(good)


def unknown_architecture(folder):
    config = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    return checkpoint.quantize(write_model(folder / "in", llama_tensors(1), config), folder / "out")


def unknown_method(folder):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 4}}
    write_model(folder / "out", {f"{UP}.qweight": torch.ones(8, 8, dtype=torch.int32)}, config)


@pytest.mark.parametrize("make", [unknown_architecture, unknown_method])
def test_what_is_not_known_is_unverified(tmp_path, make):
    make(tmp_path)
    report = checkpoint.check(tmp_path / "out", loader="transformers")
    assert report.verdicts == {"transformers": "unverified"}
    assert [finding.code for finding in report.findings] == ["unverified"]
    done = command("check", tmp_path / "out", "--loader", "transformers")
    assert done.returncode == 0
    assert "Remedy: " in done.stdout
    assert "Unverified" in done.stdout
    assert "No fault found" not in done.stdout
    assert "will not load" not in done.stdout


def test_a_rehearsal_finds_what_the_rules_miss(good, tmp_path):
    config = config_of(good)
    # Under this format, transformers looks for packed weights.
    config["quantization_config"]["config_groups"]["group_0"]["format"] = "pack-quantized"
    bad = write_model(tmp_path / "bad", tensors_in(good), config)
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        models.assert_loads_exactly(bad)
    report = checkpoint.check(bad, loader="transformers", rehearse=True)
    assert report.verdicts == {"transformers": "fails"}
    assert {finding.code for finding in report.findings} == {"rehearsal"}


def test_an_old_transformers_is_left_out_or_named(source, tmp_path, monkeypatch):
    """ComfyUI's environments have transformers 4."""
    (record := tmp_path / "transformers-4.57.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: transformers\nVersion: 4.57.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    entry = architecture.table_entry
    monkeypatch.setattr(
        architecture, "table_entry", lambda key: None if key == "llama" else entry(key)
    )
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert checkpoint.check(out, loader="transformers").verdicts == {"transformers": "unverified"}
    with pytest.raises(checkpoint.CheckpointError, match=r"5\.17 or later, and 4\.57\.1 is"):
        checkpoint.check(out, rehearse=True)


def test_an_architecture_that_the_table_lacks_is_rehearsed_unasked(source, tmp_path, monkeypatch):
    entry = architecture.table_entry
    older = {"llama": None, "versions": {"transformers": "5.0.0"}}
    monkeypatch.setattr(architecture, "table_entry", lambda key: older.get(key, entry(key)))
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert checkpoint.check(out, loader="transformers").verdicts == {"transformers": "loads"}
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert checkpoint.check(out, loader="transformers").verdicts == {"transformers": "unverified"}
    with pytest.raises(checkpoint.CheckpointError, match=r"`rehearse` needs transformers"):
        checkpoint.check(out, rehearse=True)


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    code = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    config = {"model_type": "novel", "architectures": ["Model"], "auto_map": code}
    source = write_model(tmp_path / "in", llama_tensors(1), config)
    (source / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    out = checkpoint.quantize(source, tmp_path / "out", rehearse=True).out
    report = checkpoint.check(out, loader="transformers", rehearse=True)
    assert report.verdicts == {"transformers": "unverified"}
    assert "remote code" in report.findings[0].cause
    assert not (tmp_path / "ran").exists()


def test_a_known_architecture_needs_no_torch(source, tmp_path):
    script = (
        "import sys; from fp8kit.checkpoint import *\n"
        "assert check(quantize(*sys.argv[1:]).out).verdicts['transformers'] == 'loads'\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], check=True)


def test_a_quantized_head_that_is_tied_fails(source, tmp_path):
    tied = write_model(
        tmp_path / "tied", tensors_in(source), config_of(source) | {"tie_word_embeddings": True}
    )
    options = {"include": "lm_head", "dialect": "compressed-tensors"}
    out = checkpoint.quantize(tied, tmp_path / "out", **options).out
    models.assert_loads_exactly(out)
    edit_config(out, dequantize=False)
    assert verdict(out) == verdict(out, rehearse=True) == "fails"
    with pytest.raises(RuntimeError):
        models.logits(models.load(out))


def group(settings):
    return settings["config_groups"]["group_0"]


CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


@pytest.mark.parametrize(
    ("change", "unrehearsed"),
    [
        (lambda q: q.update(quantization_status="frozen"), "fails"),
        (lambda q: q.pop("quantization_status"), "fails"),
        (lambda q: group(q).update(format="dense"), "fails"),
        (lambda q: group(q).update(format="pack-quantized"), "unverified"),
        (lambda q: group(q)["weights"].update(novel=1), "unverified"),
        (lambda q: group(q)["weights"].update(dynamic=True), "unverified"),
        (lambda q: group(q)["input_activations"].update(strategy="channel"), "unverified"),
        (lambda q: q.update(kv_cache_scheme=CACHE), "unverified"),
    ],
)
def test_settings_that_do_not_load(good, tmp_path, change, unrehearsed):
    config = config_of(good)
    change(config["quantization_config"])
    bad = write_model(tmp_path / "bad", tensors_in(good), config)
    assert (verdict(bad), verdict(bad, rehearse=True)) == (unrehearsed, "fails")
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        models.assert_loads_exactly(bad)


def test_an_activation_scheme_that_transformers_lacks(source, tmp_path):
    out = checkpoint.quantize(source, tmp_path / "out", dialect="fp8").out
    edit_config(out, activation_scheme="none")
    assert verdict(out) == "fails"
    with pytest.raises(ValueError, match="Activation scheme"):
        models.load(out)


@pytest.mark.parametrize(
    ("dropped", "settings"), [("down_proj", {}), ("novel", {"intermediate_size": 512})]
)
def test_tensors_that_do_not_fit_the_config(good, tmp_path, monkeypatch, dropped, settings):
    tensors = {name: tensor for name, tensor in tensors_in(good).items() if dropped not in name}
    bad = write_model(tmp_path / "bad", tensors, config_of(good) | settings)
    with pytest.raises(RuntimeError):
        models.load(bad)
    unrehearsed = "unverified" if settings else "fails"
    assert checkpoint.check(bad).verdicts == {"transformers": "fails", "vllm": unrehearsed}
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert set(checkpoint.check(bad).verdicts.values()) == {unrehearsed}


def test_a_rehearsal_reports_what_the_unquantized_model_lacks_too(good, tmp_path):
    tensors = tensors_in(good)
    fewer_heads = write_model(
        tmp_path / "heads", tensors, config_of(good) | {"num_key_value_heads": 1}
    )
    assert verdict(fewer_heads, rehearse=True) == "fails"
    del tensors["model.norm.weight"]
    no_norm = write_model(tmp_path / "norm", tensors, config_of(good))
    assert verdict(no_norm, rehearse=True) == "fails"
