"""Interrupted runs, full disks, other people's files and memory."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from fp8kit import checkpoint

from support.checkpoints import TOY, files_in, write_llama
from support.commands import process

FIRST = "model-00001-of-00003.safetensors"

# Runs the command line, and dies as if by `kill -9` at its nth rename, removal or flush.
MORTAL = """
import itertools, os, signal, sys
from fp8kit.cli import main
calls, last = itertools.count(), int(sys.argv.pop(1))
def mortal(call):
    def wrapped(*args, **kwargs):
        if next(calls) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **kwargs)
    return wrapped
os.replace, os.rename, os.rmdir, os.fsync = map(mortal, (os.replace, os.rename, os.rmdir, os.fsync))
main()
"""


@pytest.fixture
def source(tmp_path):
    folder = write_llama(tmp_path / "source", layers=1, shards=3)
    (folder / "tokenizer.json").write_text("{}")
    before = files_in(folder)
    yield folder
    assert files_in(folder) == before


@pytest.fixture
def wanted(source, tmp_path):
    checkpoint.quantize(source, tmp_path / "wanted")
    return files_in(tmp_path / "wanted")


def kill_at(moment, *arguments):
    line = [sys.executable, "-c", MORTAL, str(moment), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, check=False).returncode == -signal.SIGKILL


@pytest.fixture
def unfinished(source, tmp_path):
    """A run that got as far as writing all its shards."""
    (tmp_path / "out").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "fp8kit.checkpoint._writing.destination.Destination.finish", lambda self: None
        )
        checkpoint.quantize(source, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.heavy
def test_killed_at_every_moment(source, wanted, tmp_path):
    errors, resumed = checkpoint.quantize(source, tmp_path / "again").errors, set()
    for moment in itertools.count():
        out = tmp_path / f"out{moment}"
        if not kill_at(moment, "quantize", source, out):
            break
        if (out / "config.json").exists():
            assert wanted.items() <= files_in(out).items()
        else:
            assert "unfinished" in checkpoint.check(out).findings[0].cause
        shards = {path: path.stat().st_ino for path in out.glob("*.safetensors")}
        summary = checkpoint.quantize(source, out)
        assert files_in(out) == wanted
        assert {path.name for path in out.iterdir()} == wanted.keys()
        assert (summary.errors, summary.resumed) == (errors, len(shards))
        assert all(path.stat().st_ino == inode for path, inode in shards.items())
        resumed.add(summary.resumed)
    assert {0, 3} < resumed


def test_a_full_disk(source, wanted, tmp_path, monkeypatch):
    written, pwrite = itertools.count(), os.pwrite

    def scarce(descriptor, content, position):
        if next(written) > 15:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, content[:50_000], position)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", scarce)
        with pytest.raises(OSError, match=r"No space left on device: .*safetensors"):
            checkpoint.quantize(source, tmp_path / "out")
    assert not any(
        name.endswith(("config.json", ".partial")) for name in files_in(tmp_path / "out")
    )
    checkpoint.quantize(source, tmp_path / "out")
    assert files_in(tmp_path / "out") == wanted


def test_a_write_that_the_system_refuses(source, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = process("quantize", source, tmp_path / "out", preexec_fn=limit)
    assert done.returncode == 1
    assert "File too large" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_other_settings_never_resume(source, unfinished, tmp_path):
    before = files_in(unfinished)
    with pytest.raises(checkpoint.CheckpointError, match=r'other settings.*"scheme": "channel"'):
        checkpoint.quantize(source, unfinished, weights_only=True)
    assert files_in(unfinished) == before
    assert checkpoint.quantize(source, unfinished, scheme="block", overwrite=True).resumed == 0
    checkpoint.quantize(source, tmp_path / "fresh", scheme="block")
    assert files_in(unfinished) == files_in(tmp_path / "fresh")


def test_a_changed_source_never_resumes(source, unfinished):
    os.utime(source / FIRST, (0, 0))
    with pytest.raises(checkpoint.CheckpointError, match="from another source"):
        checkpoint.quantize(source, unfinished)


def test_a_cut_shard_is_written_again(source, unfinished, wanted):
    os.truncate(unfinished / FIRST, 1000)
    assert checkpoint.quantize(source, unfinished).resumed == 2
    assert files_in(unfinished) == wanted


def test_other_files_are_kept(source, unfinished, wanted, tmp_path):
    (tmp_path / "notes").mkdir()
    for out, name in ((tmp_path / "notes", "notes.txt"), (unfinished, "tokenizer.json")):
        (out / name).write_text("mine")
        with pytest.raises(checkpoint.CheckpointError, match=r"other files.*overwrite=True"):
            checkpoint.quantize(source, out, force=True)
        assert (out / name).read_text() == "mine"
    (tmp_path / "notes" / "model.safetensors").write_text("loaders would prefer this to the shards")
    (tmp_path / "notes" / "notes.txt").rename(tmp_path / "notes" / "lora.safetensors")
    checkpoint.quantize(source, tmp_path / "notes", overwrite=True)
    assert files_in(tmp_path / "notes") == wanted | {"lora.safetensors": b"mine"}


@pytest.mark.parametrize(("out", "file"), [("out", f"out/{FIRST}"), ("o.safetensors",) * 2])
def test_a_finished_result_counts_only_if_every_byte_is_ours(source, tmp_path, out, file):
    checkpoint.quantize(source, tmp_path / out)
    assert checkpoint.quantize(source, tmp_path / out).resumed
    content = bytearray((tmp_path / file).read_bytes())
    content[-1] ^= 1
    (tmp_path / file).write_bytes(content)
    with pytest.raises(checkpoint.CheckpointError, match="overwrite=True"):
        checkpoint.quantize(source, tmp_path / out)
    assert (tmp_path / file).read_bytes() == content


def test_the_source_is_never_the_destination(source, tmp_path):
    (tmp_path / "alias").symlink_to(source)
    (tmp_path / "links").mkdir()
    for path in source.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    pairs = [(source, source), (source, tmp_path / "alias"), (source, source / FIRST)]
    links = {tmp_path / "links": "tokenizer.json"}
    for model, out in [*pairs, (source / FIRST, source), (tmp_path / "links", source)]:
        with pytest.raises(checkpoint.CheckpointError, match="would change the source"):
            checkpoint.quantize(model, out, force=True, overwrite=True, copy=links.get(model, ()))


def test_two_runs_cannot_share_a_destination(source, tmp_path):
    def intrude(done, total):
        if done == 0:
            with pytest.raises(checkpoint.CheckpointError, match="another run is writing"):
                checkpoint.quantize(source, tmp_path / "out")
        seen.append((done, total))

    seen = []
    checkpoint.quantize(source, tmp_path / "out", progress=intrude)
    assert (seen[0][0], seen[-1][0]) == (0, seen[-1][1])


@pytest.mark.parametrize(("shape", "scheme"), [((1, 2**27), "channel"), ((128, 2**20), "block")])
def test_memory_stays_below_the_size_of_one_tensor(tmp_path, shape, scheme):
    entry = {"dtype": "BF16", "shape": shape, "data_offsets": [0, 2**28]}
    header = json.dumps({"fc.weight": entry}).encode()
    path = tmp_path / "in.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**28)
    (tmp_path / "config.json").write_text(json.dumps(TOY))
    script = (
        "import os, shutil; from fp8kit.checkpoint import *\n"
        f"quantize('.', 'fp8', scheme='{scheme}')\n"
        "assert check('fp8').ok\n"
        "dequantize('fp8', 'back'); shutil.rmtree('fp8'); shutil.rmtree('back')"
    )
    # A child's peak starts at its parent's, so a small process stands in between.
    launcher = (
        "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", launcher, sys.executable, "-c", script]
    assert int(subprocess.check_output(line, cwd=tmp_path)) * 1024 < 2**28


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors.index.json"])
def test_a_file_that_the_source_links_to_is_never_replaced(source, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (source / name).rename(out / name)
    (source / name).symlink_to(out / name)
    with pytest.raises(checkpoint.CheckpointError, match="would change the source"):
        checkpoint.quantize(source, out, overwrite=True, copy="tokenizer.json")
