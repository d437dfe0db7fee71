"""All that a model needs comes along into a result, or is named in a warning."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fp8kit
from fp8kit import checkpoint

from support import models
from support.checkpoints import (
    config_of,
    edit_config,
    files_in,
    tensors_in,
    tensors_warned_of,
    write_llama,
    write_model,
)
from support.commands import command

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

CT, ATTENTION = "compressed-tensors", "model.layers.0.self_attn"


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", layers=1)


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def test_each_file_is_carried_or_named_or_a_copy_of_the_weights(source, tmp_path):
    carried = ["tokenizer.json", "LICENSE", "2_Dense/model.safetensors", "2_Dense/config.json"]
    carried += ["3_Head/pytorch_model.bin", "1_Pooling/config.json"]
    named = ["weights.tar.gz", "config.json.bak", "model.safetensors.1", "sparse_linear.pt"]
    named += ["model_mtp.safetensors", "adapter_model.safetensors"]
    named += ["model-mtp-00001-of-00001.safetensors", "model-vision-tower.safetensors"]
    named += ["model-00003.safetensors", "model-head.bin", "speech_tokenizer_v1.onnx"]
    add(source, "code/ops/kernel.py", "assets/a.png")
    copies = ["pytorch_model.bin", "onnx/model.onnx", "2_Dense/pytorch_model.bin"]
    copies += ["consolidated.safetensors", "quantization_config.json", "training_args.bin"]
    copies += ["model.fp32-00001-of-00002.safetensors", "consolidated.00.pth", "model_q4.onnx"]
    add(source, *carried, *named, *copies, "codec/model.safetensors", "codec/config.json")
    (source / "notes.txt").symlink_to("gone")
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Head")]
    (source / "modules.json").write_text(json.dumps(modules))
    summary = checkpoint.quantize(source, tmp_path / "out")
    assert files_in(summary.out).keys() == {
        "config.json",
        "model.safetensors",
        "modules.json",
        *carried,
    }
    assert tensors_warned_of(summary, "left-out") == {
        *named,
        "codec/",
        "notes.txt",
        "code/",
        "assets/",
    }
    printed = command("quantize", source, tmp_path / "again", "--dry-run").stdout
    (line,) = (line for line in printed.splitlines() if line.startswith("Not copied: "))
    assert line.endswith(" and 3 more. Pass --copy with a glob for more.")
    assert sum(name in line for name in tensors_warned_of(summary, "left-out")) == 12


def test_a_broken_link_that_loaders_need_is_an_error(source, tmp_path):
    (source / "tokenizer.json").symlink_to("gone")
    with pytest.raises(checkpoint.CheckpointError, match=r"tokenizer\.json is missing: it links"):
        checkpoint.quantize(source, tmp_path / "out")


def test_separate_models_are_not_merged(tmp_path):
    (folder := tmp_path / "flux").mkdir()
    save_file({"blocks.0.fc.weight": torch.ones(8, 8)}, folder / "flux1-dev.safetensors")
    save_file({"decoder.fc.weight": torch.ones(8, 8)}, folder / "ae.safetensors")
    out = tmp_path / "out.safetensors"
    done = command("quantize", folder, out)
    assert "choose one with --file (ae.safetensors, flux1-dev.safetensors)" in done.stderr
    assert command("quantize", folder, out, "--file", "flux1-dev.safetensors").returncode == 0
    assert list(checkpoint.open(out)) == ["blocks.0.fc.weight"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_card_says_what_was_done_and_keeps_the_rest(source, tmp_path, encoding, newline):
    text = "---\nlicense: mit\nbase_model:\n- a/b\ntags: [é]\n---\n\n# Modèle\n"
    (source / "README.md").write_text(text, encoding, newline=newline)
    out = checkpoint.quantize(source, tmp_path / "out", scheme="block").out
    card = huggingface_hub.ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "mit", "base_model": ["a/b"], "tags": ["é"]}
    assert "quantized to FP8 (e4m3fn), with block scales" in card.text
    assert card.text.endswith("# Modèle\n")
    assert str(tmp_path) not in card.content


@pytest.mark.parametrize("dialect", [CT, "fp8"])
def test_saved_input_scales_are_declared(source, tmp_path, dialect):
    tensors = {}
    for name, weight in tensors_in(source).items():
        tensors[name] = fp8kit.quantize(weight, "tensor") if "proj" in name else weight
        if "proj" in name:
            tensors[name.replace(".weight", ".input_scale")] = np.float32(0.25)
    checkpoint.save(source / "model.safetensors", tensors)
    assert checkpoint.open(source).keys() == tensors.keys()
    out = checkpoint.convert(source, tmp_path / "out", dialect=dialect).out
    settings = config_of(out)["quantization_config"]
    if dialect == CT:
        assert settings["config_groups"]["group_0"]["input_activations"]["dynamic"] is False
        assert models.load(out).model.layers[0].mlp.up_proj.input_scale.item() == 0.25
    else:
        assert settings["activation_scheme"] == "static"
        assert tensors_in(out)[f"{ATTENTION}.q_proj.activation_scale"].item() == 0.25


@pytest.fixture
def cached(source, tmp_path):
    """A checkpoint with cache scales under ModelOpt's names, and fields that only `fp8` has."""
    out = checkpoint.quantize(source, tmp_path / "fp8", dialect="fp8", scheme="tensor").out
    scales = {
        f"{ATTENTION}.{x}_proj.{x}_scale": torch.tensor(v) for x, v in (("k", 0.5), ("v", 2.0))
    }
    folder = write_model(tmp_path / "cached", tensors_in(out) | scales, config_of(out))
    edit_config(folder, scale_fmt="ue8m0", expert_dtype="fp8")
    return folder


def test_cache_scales_and_fields_go_where_the_dialect_has_them(cached, tmp_path):
    same = checkpoint.convert(cached, tmp_path / "same", dialect="fp8")
    settings = config_of(same.out)["quantization_config"]
    assert (settings["scale_fmt"], settings["expert_dtype"]) == ("ue8m0", "fp8")
    assert tensors_in(same.out)[f"{ATTENTION}.v_scale"].item() == 2.0
    assert not tensors_warned_of(same, "field-dropped") | tensors_warned_of(
        same, "cache-scale-dropped"
    )

    other = checkpoint.convert(cached, tmp_path / "other", dialect=CT)
    assert tensors_warned_of(other, "field-dropped") == {"scale_fmt", "expert_dtype"}
    attention = models.load(other.out).model.layers[0].self_attn
    assert (attention.k_scale.item(), attention.v_scale.item()) == (0.5, 2.0)

    alone = checkpoint.convert(cached, tmp_path / "a.safetensors", dialect="comfyui")
    assert len(tensors_warned_of(alone, "cache-scale-dropped")) == 2


def test_half_a_set_of_cache_scales_is_not_declared(cached, tmp_path):
    tensors = {name: t for name, t in tensors_in(cached).items() if not name.endswith("v_scale")}
    half = write_model(tmp_path / "half", tensors, config_of(cached))
    summary = checkpoint.convert(half, tmp_path / "out", dialect=CT)
    assert tensors_warned_of(summary, "cache-scale-dropped") == {f"{ATTENTION}.k_proj.k_scale"}
    assert "kv_cache_scheme" not in config_of(summary.out)["quantization_config"]


def test_a_byte_order_mark_is_a_fault_for_transformers(source, tmp_path):
    out = checkpoint.quantize(source, tmp_path / "out").out
    (out / "config.json").write_text((out / "config.json").read_text(), "utf-8-sig")
    assert [f.code for f in checkpoint.check(out, loader="transformers").findings] == [
        "byte-order-mark"
    ]
    with pytest.raises(OSError, match="not a valid JSON file"):
        models.transformers.AutoConfig.from_pretrained(out)


def test_the_shards_beside_a_chosen_one_are_named(tmp_path):
    source = write_llama(tmp_path / "source", layers=1, shards=2)
    options = {"file": "model-00001-of-00002.safetensors"}
    with pytest.raises(checkpoint.CheckpointError, match="the files do not"):
        checkpoint.quantize(source, tmp_path / "out", **options)
    summary = checkpoint.quantize(source, tmp_path / "out", **options, force=True)
    assert tensors_warned_of(summary, "left-out") == {"model-00002-of-00002.safetensors"}


def test_an_index_adds_files_to_a_whole_model(source, tmp_path):
    places = dict.fromkeys(tensors_in(source), "model.safetensors")
    places["mtp.norm.weight"] = "model_mtp.safetensors"
    save_file({"mtp.norm.weight": torch.ones(8)}, source / "model_mtp.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    summary = checkpoint.quantize(source, tmp_path / "out")
    assert checkpoint.open(summary.out).keys() == places.keys()
    assert not tensors_warned_of(summary, "left-out")


def test_a_card_keeps_its_fields_after_a_blank_line(source, tmp_path):
    (source / "README.md").write_text("\n---\nlicense: mit\n---\n# Model\n")
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert huggingface_hub.ModelCard.load(out / "README.md").data.license == "mit"


def test_a_card_in_utf_16_is_not_garbled(source, tmp_path):
    (source / "README.md").write_text("# Model\n", "utf-16")
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert (out / "README.md").read_text("utf-16") == "# Model\n"


def test_a_cache_without_scales_and_sparsity_are_carried_or_named(source, tmp_path):
    cache = {"num_bits": 8, "type": "float", "dynamic": True, "strategy": "token"}
    fields = {"kv_cache_scheme": cache, "sparsity_config": {"format": "dense"}}
    edit_config(first := checkpoint.quantize(source, tmp_path / "a", scheme="block").out, **fields)
    same = checkpoint.convert(first, tmp_path / "same", dialect=CT).out
    assert config_of(same)["quantization_config"].items() >= fields.items()
    other = checkpoint.convert(first, tmp_path / "other", dialect="fp8")
    assert tensors_warned_of(other, "field-dropped") == fields.keys()
