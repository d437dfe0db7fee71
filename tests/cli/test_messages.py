"""Errors name keywords in Python, and flags on the command line."""

import shlex

import pytest

from fp8kit import checkpoint

from support.checkpoints import write_llama
from support.commands import command


@pytest.mark.parametrize(
    ("options", "keywords", "flags"),
    [
        (
            {"scheme": "block", "dialect": "fp8"},
            "use `scheme='channel', dialect='compressed-tensors'`.",
            "use --scheme channel --dialect compressed-tensors.",
        ),
        ({"scheme": "tensor", "scales": "search"}, "drop `scales`", "drop --scales"),
        ({"scheme": "block", "dialect": "fp8"}, "With `force=True`,", "With --force,"),
        (
            {"skip": r"re:it's\.x"},
            '`skip="re:it\'s\\\\.x"`',
            "--skip " + shlex.quote(r"re:it's\.x"),
        ),
    ],
)
def test_options_are_spelled_as_the_user_would_type_them(tmp_path, options, keywords, flags):
    source, out = write_llama(tmp_path / "source", layers=1, inner=192), tmp_path / "out"
    with pytest.raises(checkpoint.CheckpointError) as raised:
        checkpoint.quantize(source, out, **options)
    assert keywords in str(raised.value)
    assert "--" not in str(raised.value)
    printed = command("quantize", source, out, *(f"--{k}={v}" for k, v in options.items())).stderr
    assert flags in printed
    assert "=" not in printed


@pytest.mark.parametrize("name", ["`foo`", r"`skip='\x'`"])
def test_backticks_in_a_name_are_left_alone(tmp_path, name):
    done = command("check", name, cwd=tmp_path)
    assert done.stderr == f"fp8kit: error: {name} does not exist\n"
