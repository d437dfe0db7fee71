"""The wheel for Windows is built, and run under Wine."""

import itertools
import json
import shutil

import pytest

from fp8kit import checkpoint

from support.checkpoints import files_in, write_llama
from support.wine import Wine, windows_path

pytestmark = pytest.mark.slow

# Runs the command line, and waits to be killed at its nth rename or flush.
MORTAL = """
import itertools, os, sys, time
from fp8kit.cli import main
calls, last = itertools.count(), int(sys.argv.pop(1))
def mortal(call):
    def wrapped(*arguments):
        if next(calls) == last:
            print("now", flush=True)
            time.sleep(600)
        return call(*arguments)
    return wrapped
os.replace, os.rename, os.fsync = map(mortal, (os.replace, os.rename, os.fsync))
main()
"""
# A second run tries the same place while the first has it.
INTRUDER = """
import subprocess, sys
from fp8kit import checkpoint
def intrude(done, total):
    if not done:
        subprocess.run([sys.executable, "-m", "fp8kit", "quantize", *sys.argv[1:]])
checkpoint.quantize(*sys.argv[1:], progress=intrude)
"""


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    return Wine(tmp_path_factory.mktemp("wine"))


@pytest.fixture
def fp8kit(wine, tmp_path):
    return lambda *arguments: wine.python("-m", "fp8kit", *arguments, cwd=tmp_path)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A model in shards, with a subfolder and a card, under a name that cp1252 cannot spell."""
    monkeypatch.chdir(tmp_path)
    folder = write_llama(tmp_path / "models" / "模型", layers=1, shards=3)
    (folder / "README.md").write_text("# Ein Modell für 模型\n", "utf-8")
    (folder / "notes").mkdir()
    (folder / "notes/a.txt").write_bytes(b"line\nfeed\r\n\x1a")
    return "models/模型"


@pytest.mark.parametrize(
    "tests",
    [
        "tests/core",
        "tests/matmul --ignore=tests/matmul/test_arguments.py",  # which needs JAX and torch
        "tests/dtypes/test_like_float16.py tests/dtypes/test_rounding.py",
    ],
)
def test_the_tests_of_arrays_pass(wine, tests):
    done = wine.python("-m", "pytest", "-q", "--tb=short", "-k", "not qemu", *tests.split())
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-9000:]


@pytest.mark.parametrize("scheme", ["channel", "nvfp4"])
def test_a_real_model_has_the_bytes_that_it_has_on_linux(fp8kit, tmp_path, scheme):
    from huggingface_hub import hf_hub_download

    (model := tmp_path / "model").mkdir()
    for name in "config.json", "model.safetensors", "tokenizer.json":
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), model)
    done = fp8kit("quantize", windows_path(model), "out", "--scheme", scheme)
    assert done.returncode == 0, done.stdout
    wanted = checkpoint.quantize(model, tmp_path / "wanted", scheme=scheme).out
    assert files_in(tmp_path / "out") == files_in(wanted)
    report = json.loads(fp8kit("check", "out", "--json").stdout)
    assert report["verdicts"] == checkpoint.check(wanted).verdicts


def test_a_killed_run_resumes_with_the_same_bytes(wine, fp8kit, source, tmp_path):
    # On Windows, command lines usually expand a pattern against the current folder.
    (tmp_path / "my_proj").touch()
    options = "--skip", "*wn_proj", "--include", "*_proj", "--copy", "notes\\*", "--overwrite"
    options_here = {"skip": "*wn_proj", "include": "*_proj", "copy": "notes/*"}
    wanted = files_in(checkpoint.quantize(source, "wanted", **options_here).out)
    arguments = "quantize", source.replace("/", "\\"), "out", *options
    for moment in itertools.count(0, 4):
        checkpoint.quantize(source, "out", scheme="tensor", overwrite=True)
        if not wine.kill_at(b"now", "-c", MORTAL, str(moment), *arguments, cwd=tmp_path):
            break
        done = fp8kit(*arguments)
        assert done.returncode == 0, done.stdout
        assert files_in(tmp_path / "out") == wanted
    assert moment > 12
    assert fp8kit(*arguments[:-1]).returncode == 0  # which compares what is there


def test_two_runs_cannot_share_a_destination(wine, source, tmp_path):
    done = wine.python("-c", INTRUDER, source, "out", cwd=tmp_path)
    assert (done.returncode, b"another run is writing" in done.stdout) == (0, True), done.stdout
    assert not list(tmp_path.glob("out/.*"))


def test_check_names_damage(fp8kit, source, tmp_path):
    shard = next(checkpoint.quantize(source, "模型-fp8").out.glob("*.safetensors"))
    assert fp8kit("check", "模型-fp8").returncode == 0
    shard.write_bytes(shard.read_bytes()[:-1])
    done = fp8kit("check", "模型-fp8")
    assert (done.returncode, shard.name.encode() in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize("spelling", ["\\\\?\\{}", "{}."])
def test_no_spelling_of_the_source_is_overwritten(fp8kit, source, tmp_path, spelling):
    before, shard = files_in(tmp_path), next((tmp_path / source).glob("*.safetensors"))
    for path in shard, shard.parent:
        out = spelling.format(windows_path(path))
        assert fp8kit("quantize", windows_path(path), out, "--overwrite", "--force").returncode == 1
    assert files_in(tmp_path) == before


def test_a_model_that_is_open_is_refused_whole(wine, source, tmp_path):
    before = files_in(out := checkpoint.quantize(source, "out", scheme="tensor").out)
    script = "from fp8kit.cli import main; import sys; held = open(sys.argv.pop()); main()"
    arguments = (
        "quantize",
        source,
        "out",
        "--overwrite",
        windows_path(max(out.glob("*.safetensors"))),
    )
    assert b"close the program" in wine.python("-c", script, *arguments, cwd=tmp_path).stdout
    assert files_in(out) == before
