"""Faulty models and odd names give `evaluate` a plain error, or a command that runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fp8kit.cli import _app
from fp8kit.torch import evaluate

from support.checkpoints import config_of, files_in, write_llama
from support.needs import ROOT

QUICK = {"schemes": "channel", "tokens": 8}


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "llama", layers=1, hidden=128, inner=128)


def change(folder, **settings):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))


# The command line prints a ValueError or an OSError without a traceback.
@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_size": 128.0},
        {"intermediate_size": "128"},
        {"num_attention_heads": 0},
        {"hidden_act": "unheard_of"},
        {"rope_parameters": {"rope_type": "unheard_of"}},
        {"bos_token_id": 96},
        {"pad_token_id": 1000},
    ],
    ids=str,
)
def test_a_faulty_config(llama, settings):
    change(llama, **settings)
    with pytest.raises(ValueError, match=r"config\.json describes it|token id 96"):
        evaluate(llama, **QUICK)


@pytest.mark.parametrize(
    "content", ["{}", "[1]", '{"model": {"type": "None"}, "added_tokens": []}']
)
def test_a_faulty_tokenizer(llama, content):
    (llama / "tokenizer.json").write_text(content)
    with pytest.raises(ValueError, match="needs the tokenizer"):
        evaluate(llama, text=ROOT / "LICENSE", **QUICK)


def test_a_request_for_flash_attention_is_ignored(llama):
    wanted = evaluate(llama, **QUICK).schemes
    change(llama, attn_implementation="flash_attention_2", _attn_implementation="flash_attention_2")
    assert evaluate(llama, **QUICK).schemes == wanted


@pytest.mark.parametrize("name", ["text.html", "link.html", "llama/config.json"])
def test_the_report_never_replaces_an_input(llama, tmp_path, name):
    (text := tmp_path / "text.html").write_text("some text")
    (tmp_path / "link.html").symlink_to(llama / "model.safetensors")
    before = files_in(tmp_path)
    line = ["evaluate", llama, "--text", text, "--report", tmp_path / name]
    assert "which is an input" in str(CliRunner().invoke(_app, list(map(str, line))).exception)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", ["-model", "it's $a b", "tab\there", "inner/.."])
def test_the_command_runs_whatever_the_folder_is_called(llama, tmp_path, monkeypatch, name):
    monkeypatch.chdir(llama if name == "inner/.." else tmp_path)
    Path("inner").mkdir() if name == "inner/.." else shutil.copytree(llama, name)
    line = evaluate(name, **QUICK).command
    assert line.isprintable()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-c", line], check=True, env=os.environ | {"PATH": path})
    assert len(list(Path().glob("*-fp8/config.json"))) == 1
