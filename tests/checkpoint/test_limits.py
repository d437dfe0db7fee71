"""Tight limits and odd surroundings give a result or a plain error."""

import json
import os
import resource
import subprocess
import sys
import threading

import pytest

from fp8kit import checkpoint

from support.checkpoints import config_of, edit_config, files_in, write_llama
from support.commands import process


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", layers=1)


@pytest.mark.heavy
def test_a_shard_larger_than_the_address_space(tmp_path):
    size = 3 << 30
    entry = {"dtype": "BF16", "shape": [size >> 14, 1 << 13], "data_offsets": [0, size]}
    header = json.dumps({"fc.weight": entry}).encode()
    (path := tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    few = os.environ | {"OPENBLAS_NUM_THREADS": "2"}  # each reserves address space
    done = process("quantize", path, tmp_path / "out", "--force", preexec_fn=limit, env=few)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / "model.safetensors").stat().st_size > size // 2
    (tmp_path / "out" / "model.safetensors").unlink()


@pytest.mark.parametrize("allowed", [0, 1])
def test_threads_that_cannot_start(source, tmp_path, monkeypatch, allowed):
    wanted, start = (
        files_in(checkpoint.quantize(source, tmp_path / "wanted").out),
        threading.Thread.start,
    )
    tickets = [start] * allowed

    def scarce(thread):
        if not tickets:
            raise RuntimeError("can't start new thread")
        tickets.pop()(thread)

    monkeypatch.setattr(threading.Thread, "start", scarce)
    if allowed:
        assert files_in(checkpoint.quantize(source, tmp_path / "out").out) == wanted
    else:
        with pytest.raises(OSError, match="can't start new thread: raise the limit"):
            checkpoint.quantize(source, tmp_path / "out")


@pytest.mark.parametrize("how", ["closed", "unread"])
def test_stderr_is_not_needed(source, tmp_path, how):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stderr": writer} if how == "unread" else {"preexec_fn": lambda: os.close(2)}
    line = [sys.executable, "-m", "fp8kit", "quantize", source, tmp_path / "out"]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False, **options)
    os.close(writer)
    assert (done.returncode, done.stdout[:5]) == (0, "Wrote")
    assert checkpoint.check(tmp_path / "out").ok


def test_the_root_of_a_fresh_disk(source, tmp_path):
    (tmp_path / "disk" / "lost+found").mkdir(parents=True)
    assert checkpoint.quantize(source, tmp_path / "disk").changed
    assert (tmp_path / "disk" / "lost+found").is_dir()


@pytest.mark.parametrize("pattern", ["a{99999999999999999999}", "(" * 5000 + ")" * 5000])
def test_regular_expressions_that_overflow(source, tmp_path, pattern):
    with pytest.raises(checkpoint.CheckpointError, match="not a regular expression"):
        checkpoint.quantize(source, tmp_path / "out", skip=f"re:{pattern}")
    edit_config(out := checkpoint.quantize(source, tmp_path / "out").out, ignore=[f"re:{pattern}"])
    assert "invalid pattern" in checkpoint.check(out).findings[0].cause


@pytest.mark.parametrize("depth", [100, 600])
def test_deep_nesting_that_json_still_parses(source, tmp_path, depth):
    text = json.dumps(config_of(source))[:-1] + ', "a": {' * depth + "}" * (depth + 1)
    (source / "config.json").write_text(text.replace("{, ", "{"))
    with pytest.raises(checkpoint.CheckpointError, match="nested more than 64 levels"):
        checkpoint.quantize(source, tmp_path / "out")
