"""Damaged and hostile sources get a refusal that names the cause, and nothing is written."""

import json
import os
import struct

import pytest
import torch

from fp8kit import checkpoint

from support.checkpoints import TOY, llama_tensors, write_llama, write_model
from support.commands import command, process

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size % (folder / name).stat().st_size)


def put(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def index_of(shard):
    return put(INDEX, json.dumps({"weight_map": {"w": shard}}).encode())


def header_of(**entry):
    text = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry})
    return put(WEIGHTS, struct.pack("<Q", len(text)) + text.encode() + bytes(4))


def relink(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("../blobs/gone")


def pipe(folder):
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)


DAMAGE = {
    "cut data": (1, cut(WEIGHTS, -1), "model.safetensors is cut short"),
    "cut header": (1, cut(WEIGHTS, 100), "model.safetensors is cut short"),
    "empty file": (1, cut(WEIGHTS, 0), "model.safetensors is cut short"),
    "cut shard": (3, cut(SHARD, -1000), f"{SHARD} is cut short"),
    "no weights": (1, remove(WEIGHTS), "has no model.safetensors"),
    "no config": (1, remove("config.json"), "config.json is missing"),
    "no shard": (3, remove(SHARD), f"{SHARD} is missing"),
    "no shard or index": (3, remove(SHARD, INDEX), f"{SHARD} is missing"),
    "dead link": (1, relink, "blobs/gone, which does not exist"),
    "pipe": (1, pipe, "not a regular file"),
    "LFS pointer": (1, put(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
    "huge header": (1, put(WEIGHTS, b"\xff" * 64), "the limit is 100000000"),
    "huge shape": (1, header_of(shape=[2**40, 2**40]), "not a valid safetensors file"),
    "unknown type": (1, header_of(dtype="F7"), "not a valid safetensors file"),
    "pickle": (1, lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"), "save_pretrained"),
    "index to parent": (3, index_of("../model.safetensors"), "outside its own folder"),
    "index to root": (3, index_of("/model.safetensors"), "outside its own folder"),
    "index to pickle": (3, index_of("model.bin"), "not a safetensors file"),
    "index to number": (3, index_of(3), "no weight_map"),
    "cut index": (3, cut(INDEX, 50), "index.json is not valid JSON"),
    "cut config": (1, cut("config.json", 20), "config.json is not valid JSON"),
    "deep config": (1, put("config.json", b"[" * 100_000), "config.json is not valid JSON"),
    "config list": (1, put("config.json", b"[]"), "must hold a JSON object"),
    "GPTQ": (1, put("config.json", b'{"quantization_config": {"quant_method": "gptq"}}'), "gptq"),
}


@pytest.mark.parametrize(("shards", "damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(tmp_path, shards, damage, cause):
    source = write_llama(tmp_path / "source", layers=1, shards=shards)
    damage(source)
    with pytest.raises(checkpoint.CheckpointError, match=cause):
        checkpoint.quantize(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("verb", ["quantize", "dequantize", "convert", "check"])
@pytest.mark.parametrize(("path", "cause"), [("source", "cut short"), ("absent", "does not exist")])
def test_commands_show_no_traceback(tmp_path, verb, path, cause):
    cut(WEIGHTS, -1)(write_llama(tmp_path / "source", layers=1))
    rest = {"check": [], "convert": ["out", "--dialect", "fp8"]}.get(verb, ["out"])
    done = command(verb, tmp_path / path, *rest, cwd=tmp_path)
    assert done.returncode == 1
    assert cause in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_a_name_that_is_nowhere(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = process("quantize", "nobody/nothing", "out", cwd=tmp_path, env=offline)
    assert done.returncode == 1
    assert done.stderr.startswith("fp8kit: error: nobody/nothing is not a folder or file here")


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("scheme", ["tensor", "channel", "block", "mxfp8"])
def test_nonfinite_weights_end_the_run_and_can_be_skipped(tmp_path, scheme, value):
    tensors = llama_tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][200, 300] = value
    source, out = write_model(tmp_path / "source", tensors, shards=3), tmp_path / "out"
    with pytest.raises(checkpoint.CheckpointError, match=r"1\.mlp\.down_proj\.weight holds NaN"):
        checkpoint.quantize(source, out, scheme=scheme)
    assert not out.exists()
    options = {"scheme": scheme, "skip": "model.layers.1.mlp.down_proj"}
    with pytest.raises(checkpoint.CheckpointError, match=r"down_proj\.weight holds .* spread"):
        checkpoint.quantize(source, out, **options)
    assert not out.exists()
    summary = checkpoint.quantize(source, out, **options, force=True)
    assert len(summary.changed) == 13


def test_names_are_printed_as_text(tmp_path):
    name = "[bold red]x[/]\x1b[2J\n.weight"
    tensors = {name: torch.ones(4, 4), "[/nothing].embed.weight": torch.ones(4, 4)}
    done = command("quantize", write_model(tmp_path / "source", tensors, TOY), tmp_path / "out")
    assert r"in [bold red]x[/]\x1b[2J\n.weight" in done.stdout
    assert "[/nothing].embed.weight (embedding)" in done.stdout
    tensors[name][0, 0] = float("nan")
    source = write_model(tmp_path / "nan", tensors, TOY)
    for done in (command("check", source), command("quantize", source, tmp_path / "again")):
        assert r"[bold red]x[/]\x1b[2J" in done.stdout + done.stderr
        assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": "tile"}, "scheme must be one of 'tensor', 'channel', 'block', 'mxfp8'"),
        ({"dialect": "modelopt"}, "dialect must be one of"),
        ({"dialect": "fp8", "scheme": "channel"}, "no channel scheme, only block, tensor"),
        ({"dialect": "comfyui", "scheme": "block"}, "no block scheme, only tensor, nvfp4"),
        ({"dialect": "fp8", "weights_only": True}, "cannot say `weights_only`"),
        ({"skip": ["qproj"]}, "`skip='qproj'` matches no tensor"),
        ({"skip": ["re:down_proj"]}, "it must match from the start"),
        ({"skip": ["re:("]}, "not a regular expression"),
        ({"skip": ["layers"]}, "nothing to quantize"),
    ],
)
def test_bad_options(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        checkpoint.quantize(write_llama(tmp_path / "source", layers=1), tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("source", "out", "cause"),
    [
        ("~no-such-user/model", "out", "does not exist"),
        ("", "out", "a path is empty"),
        ("source", "", "a path is empty"),
        ("source", "out.gguf", "writes no .gguf files"),
        ("source/config.json", "out", "name the model's folder"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, source, out, cause):
    monkeypatch.chdir(tmp_path)
    write_llama("source", layers=1)
    with pytest.raises((OSError, ValueError), match=cause):
        checkpoint.quantize(source, out, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
