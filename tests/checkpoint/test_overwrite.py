"""`overwrite` leaves nothing of the old model, and a source that changes gives no result."""

import errno
import itertools
import json
import os
import shutil

import pytest
from safetensors.torch import save_file

from fp8kit import checkpoint

from support.checkpoints import files_in, llama_tensors, write_llama, write_model
from support.commands import command

OTHER_INDEX = "diffusion_pytorch_model.safetensors.index.json"
OLD = [
    *("tokenizer.json", "vocab.json", "merges.txt", "spiece.model", "generation_config.json"),
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "adapter_config.json"),
    *("part-a.safetensors", "2_Dense/model.safetensors", "modules.json", "recipe.yaml"),
    *(OTHER_INDEX, "pytorch_model.bin"),
    *("tokenizer.model.v3", "tokenizer.4.0.0.json", "bpe.codes", "target_vocab.json"),
    *("tf_model.h5", "custom_generate/generate.py"),
]


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", layers=1, shards=2)


@pytest.fixture
def old(tmp_path):
    """Its shards have the names and the sizes of the new ones, and other values."""
    doubled = {name: tensor * 2 for name, tensor in llama_tensors(layers=1).items()}
    out = checkpoint.quantize(
        write_model(tmp_path / "older", doubled, shards=2), tmp_path / "out"
    ).out
    for name in [*OLD, "notes.txt"]:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("old")
    (out / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}, {"path": "../source"}]')
    (out / OTHER_INDEX).write_text('{"weight_map": {"a": "part-a.safetensors"}}')
    return out


@pytest.fixture
def wanted(source, tmp_path):
    return files_in(checkpoint.quantize(source, tmp_path / "wanted").out) | {"notes.txt": b"old"}


def test_a_dry_run_lists_what_then_goes(source, old, wanted):
    before = files_in(old)
    printed = command("quantize", source, old, "--overwrite", "--dry-run").stdout
    assert files_in(old) == before
    assert all(f"\n  {name}\n" in printed for name in OLD)
    assert set(checkpoint.quantize(source, old, overwrite=True).removed) == before.keys() - {
        "notes.txt"
    }
    assert files_in(old) == wanted
    assert {path.name for path in old.iterdir()} == wanted.keys()


def test_a_run_that_fails_removes_nothing(old, tmp_path):
    before, tensors = files_in(old), llama_tensors(layers=1)
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = float("nan")
    with pytest.raises(checkpoint.CheckpointError, match="holds NaN"):
        checkpoint.quantize(write_model(tmp_path / "nan", tensors, shards=2), old, overwrite=True)
    assert files_in(old) == before


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_disk_that_cannot_hold_both_models_is_refused(source, old, monkeypatch, dry_run):
    before, usage = files_in(old), shutil.disk_usage(old)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10_000))
    with pytest.raises(OSError, match=r"No space left.*The old model stays") as raised:
        checkpoint.quantize(source, old, overwrite=True, dry_run=dry_run)
    assert (raised.value.errno, files_in(old)) == (errno.ENOSPC, before)


def test_a_small_file_that_cannot_be_written_removes_nothing(source, old, wanted, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (source / "a.txt").write_text("asked for")
    (source / "b.txt").write_text("asked for")
    before, copies = files_in(old), [full, shutil.copyfileobj]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", lambda *files: copies.pop()(*files))
        with pytest.raises(OSError, match="No space left"):
            checkpoint.quantize(source, old, overwrite=True, copy="*.txt")
    assert before.items() <= files_in(old).items()
    assert checkpoint.quantize(source, old, overwrite=True).resumed == 2
    assert files_in(old) == wanted


@pytest.mark.parametrize("has_model", [True, False])
def test_files_that_only_look_like_a_models_stay(source, old, tmp_path, has_model):
    out = old if has_model else tmp_path / "mine"
    mine = ["model-best.pth", "model.epoch3.bin", "word2vec.model", "page.html.jinja"]
    mine += ["data.index.json", "lora.safetensors", "train_config.json", "2_Dense/notes.txt"]
    mine += [] if has_model else ["recipe.yaml", "params.json", "tokenizer.json"]
    for name in mine:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    checkpoint.quantize(source, out, overwrite=True)
    assert files_in(out).items() >= dict.fromkeys(mine, b"mine").items()


@pytest.mark.parametrize("name", ["lora.safetensors", "adapter_config.json"])
def test_a_file_that_loaders_would_read_with_the_result_is_refused(tmp_path, name):
    (out := tmp_path / "mine").mkdir()
    (out / name).write_text("mine")
    with pytest.raises(checkpoint.CheckpointError, match=f"holds {name}, which loaders would read"):
        checkpoint.quantize(write_llama(tmp_path / "whole", layers=1), out, overwrite=True)
    assert files_in(out) == {name: b"mine"}


def test_interrupted_at_every_moment(source, old, wanted, tmp_path):
    """The folder loads as the old model, as the new one, or not at all."""
    before, outcomes = files_in(old), set()

    class Killed(BaseException):
        pass

    def mortal(call):
        def wrapped(*arguments, **options):
            if next(calls) >= moment:
                raise Killed
            return call(*arguments, **options)

        return wrapped

    for moment in itertools.count():
        out, calls = shutil.copytree(old, tmp_path / f"out{moment}"), itertools.count()
        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in ("replace", "rename", "unlink"):
                    patch.setattr(os, name, mortal(getattr(os, name)))
                checkpoint.quantize(source, out, overwrite=True)
            break
        except Killed:
            found = files_in(out)
        shards = {name: found.get(name) for name in wanted if name.startswith(("model", "config"))}
        state = [files.items() >= shards.items() for files in (before, wanted)]
        assert any(state) or "config.json" not in found
        outcomes.add(tuple(state))
        if not before.items() <= found.items():  # then all of the new model is on disk
            assert set(wanted.values()) <= set(found.values())
        checkpoint.quantize(source, out, overwrite=True)
        assert files_in(out) == wanted
    assert len(outcomes) == 3


def test_a_collection_of_files_is_not_an_old_model(source, tmp_path):
    (out := tmp_path / "models").mkdir()
    (out / "flux.safetensors").write_text("mine")
    summary = checkpoint.quantize(source, out, overwrite=True)
    assert (out / "flux.safetensors").read_text() == "mine"
    assert [(f.code, f.tensor) for f in summary.warnings] == [("other-weights", "flux.safetensors")]


def test_scripts_and_the_files_behind_a_link_stay(source, old, tmp_path):
    shared = (old / "additional_chat_templates").rename(tmp_path / "shared")
    (old / "additional_chat_templates").symlink_to(shared)
    (old / "tokenizer.py").write_text("mine")
    checkpoint.quantize(source, old, overwrite=True)
    assert not (old / "additional_chat_templates").exists()
    assert files_in(shared) == {"tools.jinja": b"old"}
    assert (old / "tokenizer.py").read_text() == "mine"


def replace_shard(source):
    path = source / "model-00001-of-00002.safetensors"
    names = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    tensors = {n: t for n, t in llama_tensors(layers=1).items() if names[n] == path.name}
    save_file(tensors, source / "next", {"step": "1000000"})
    (source / "next").replace(path)


CHANGES = {
    "replaced": replace_shard,
    "cut": lambda source: os.truncate(source / "model-00002-of-00002.safetensors", 1000),
    "removed": lambda source: (source / "model-00002-of-00002.safetensors").unlink(),
    "config": lambda source: (source / "config.json").write_text("{}"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_a_source_that_changes_leaves_no_shard(source, tmp_path, change, share, out):
    pending = [change]

    def progress(done, total):
        if done >= share * total and pending:
            pending.pop()(source)

    with pytest.raises(checkpoint.CheckpointError, match="has changed since it was opened"):
        checkpoint.quantize(source, tmp_path / "results" / out, progress=progress)
    assert files_in(tmp_path / "results") == {}
