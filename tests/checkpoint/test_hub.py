"""Names on the Hub, against a mock on loopback."""

import os
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch

from fp8kit import checkpoint

from support import hub
from support.checkpoints import files_in, write_llama
from support.commands import process

CARD = b"---\nlicense: mit\nbase_model:\n# the first\n\n- org/older\n---\n# Model\n"
UNUSED = {"pytorch_model.bin": b"1", "onnx/model.onnx": b"2", "codec/model.safetensors": b"3"}
WITH_CODE = {
    "tokenizer_config.json": b'{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
    "words.py": b"from .split import split",
    "split.py": b"",
    "README.md": b"![](assets/a.png)",
    "assets/a.png": b"5",
    "eval/scores.json": b"6",
}


def matrix(name):
    return safetensors.torch.save({f"{name}.weight": torch.ones(8, 8)})


@pytest.fixture
def served(tmp_path):
    """Runs a command against the mock, with a cache of its own."""
    main = files_in(write_llama(tmp_path / "main", layers=1, shards=2))
    small = files_in(write_llama(tmp_path / "small", layers=1, hidden=128))
    pipeline = {"model_index.json": b"{}", "text_encoder/pytorch_model.bin": b"4"}
    pipeline |= {f"{part}/config.json": b"{}" for part in ("transformer", "vae")}
    pipeline |= {
        f"{p}/diffusion_pytorch_model.safetensors": matrix(p) for p in ("transformer", "vae")
    }
    extras = {"README.md": CARD, "tokenizer.json": b"{}", **UNUSED}
    repositories = {
        "org/llama": {"main": main | extras, "small": {f"a b/{n}": c for n, c in small.items()}},
        "org/code": {"main": small | WITH_CODE | {"train.py": b""}},
        "org/pipeline": {"main": pipeline},
        "org/mistral": {
            "main": {
                "consolidated.safetensors": matrix("fc"),
                "params.json": b"{}",
                "tekken.json": b"[]",
            }
        },
        "org/files": {"main": {"flux.safetensors": matrix("fc"), "ae.safetensors": matrix("up")}},
    }
    with hub.serving(repositories) as (address, fetched):
        environment = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
        environment |= {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def run(*arguments, **changes):
            return process(*arguments, cwd=tmp_path, env=environment | changes)

        run.fetched, run.environment = fetched, environment
        yield run


def test_a_sharded_model_and_then_its_cache(served, tmp_path):
    done = served("quantize", "org/llama", "out")
    assert done.returncode == 0, done.stderr
    assert "No files matched" not in done.stderr
    assert "Not copied: codec/. " in done.stdout
    assert not UNUSED.keys() & served.fetched
    card = huggingface_hub.ModelCard.load(tmp_path / "out" / "README.md").data
    assert (card.base_model, card.base_model_relation, card.license) == (
        "org/llama",
        "quantized",
        "mit",
    )

    # As after transformers has loaded the model alone.
    next((tmp_path / "cache").rglob("README.md")).unlink()
    done = served("quantize", "org/llama", "offline", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    assert "only the files in its cache are in the result" in done.stdout
    assert files_in(tmp_path / "offline").items() < files_in(tmp_path / "out").items()

    (tokenizer := next((tmp_path / "cache").rglob("tokenizer.json"))).unlink()
    done = served("quantize", "org/llama", "bare", HF_HUB_OFFLINE="1")
    assert "its cache has no tokenizer of org/llama" in done.stderr
    assert f"name {tokenizer.parent} as the source" in done.stderr
    assert not (tmp_path / "bare").exists()
    by_path = checkpoint.quantize(tokenizer.parent, tmp_path / "bare").out
    assert files_in(by_path).keys() == files_in(tmp_path / "offline").keys() - {"tokenizer.json"}


def test_what_fetched_files_refer_to_is_fetched_too(served, tmp_path):
    assert served("quantize", "org/code", "out", "--copy", "eval/*.json").returncode == 0
    assert files_in(tmp_path / "out").keys() == {"config.json", "model.safetensors", *WITH_CODE}
    assert "train.py" not in served.fetched


@pytest.mark.heavy
def test_a_revision_and_a_subfolder(served, tmp_path):
    part = ("--revision", "small", "--subfolder", "a b")
    assert served("quantize", "org/llama", "out", *part).returncode == 0
    wanted = checkpoint.quantize(tmp_path / "small", tmp_path / "wanted").out
    assert files_in(tmp_path / "out") == files_in(wanted)
    assert served("check", "org/llama", *part, HF_HUB_OFFLINE="1").returncode == 0
    assert "Revision Not Found" in served("check", "org/llama", "--revision", "none").stderr
    assert "org/llama has no none" in served("check", "org/llama", "--subfolder", "none").stderr
    script = (
        "import fp8kit.torch as t; part = {'revision': 'small', 'subfolder': 'a b'}\n"
        "print(t.load('org/llama', **part).config.hidden_size)\n"
        "print(t.evaluate('org/llama', schemes='channel', tokens=8, **part).command)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=served.environment, text=True
    )
    assert printed.startswith(
        "128\nfp8kit quantize org/llama llama-fp8 --revision small --subfolder 'a b'"
    )


def test_a_pipeline_lists_its_parts(served, tmp_path):
    error = served("quantize", "org/pipeline", "a.safetensors").stderr
    assert (
        "is a diffusers pipeline: choose one of its parts with --subfolder (transformer, vae)"
        in error
    )
    assert (
        served("quantize", "org/pipeline", "a.safetensors", "--subfolder", "transformer").returncode
        == 0
    )
    assert list(checkpoint.open(tmp_path / "a.safetensors")) == ["transformer.weight"]
    assert all(name.startswith("transformer/") for name in served.fetched)


def test_one_file_of_several(served, tmp_path):
    assert "choose one with --file" in served("quantize", "org/files", "a.safetensors").stderr
    assert (
        served("quantize", "org/files", "a.safetensors", "--file", "flux.safetensors").returncode
        == 0
    )
    assert list(checkpoint.open(tmp_path / "a.safetensors")) == ["fc.weight"]
    assert served.fetched == ["flux.safetensors"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"revision": "main"}, "is for a name on the Hub"),
        ({"subfolder": "../other"}, "must lie inside the model"),
        ({"file": "/model.safetensors"}, "must lie inside the model"),
        ({"file": "absent.safetensors"}, "does not exist"),
    ],
)
def test_options_that_do_not_suit_a_folder(tmp_path, options, cause):
    with pytest.raises((OSError, ValueError), match=cause):
        checkpoint.open(write_llama(tmp_path, layers=1), **options)


def test_mistrals_file_comes_with_its_params(served):
    served("check", "org/mistral", "--file", "consolidated.safetensors")
    assert sorted(served.fetched) == ["consolidated.safetensors", "params.json", "tekken.json"]
