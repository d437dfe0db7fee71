"""Each command's help ends with an example that can be copied and run."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import transformers
import typer.main
import typer.rich_utils
from typer.testing import CliRunner

from fp8kit.cli import _app

from support import language_models
from support.needs import tool


def commands(group: Any) -> Iterator[str]:
    for name, command in getattr(group, "commands", {}).items():
        yield name
        yield from (f"{name} {inner}" for inner in commands(command))


COMMANDS = list(commands(typer.main.get_command(_app)))


def run(*arguments: str) -> str:
    done = CliRunner().invoke(_app, arguments, prog_name="fp8kit", catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def help_of(command: str, columns: int = 80) -> str:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.rich_utils, "MAX_WIDTH", columns)
        patch.setattr(typer.rich_utils, "FORCE_TERMINAL", False)  # no colours
        return run(*command.split(), "--help")


def example(command: str, columns: int = 80) -> str:
    (line,) = help_of(command, columns).partition("Example:")[2].strip().splitlines()[2:]
    return line


def run_example(command: str, hub: dict[str, str]) -> str:
    program, *words = shlex.split(example(command))
    assert program == "fp8kit"
    fewer = ["--tokens", "64"] if command == "evaluate" else []
    return run(*(hub.get(word, word) for word in words), *fewer)


@pytest.fixture(scope="module")
def hub(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    """A tiny model for each name on the Hub."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
    )
    folder = tmp_path_factory.mktemp("hub")
    plain, fp8 = str(language_models.save(folder / "plain", config)), str(folder / "fp8")
    run("quantize", plain, fp8, "--dialect", "fp8")
    return {"HuggingFaceTB/SmolLM2-135M-Instruct": plain, "Qwen/Qwen3-0.6B-FP8": fp8}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_runs(
    command: str, hub: dict[str, str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    if command == "emit spirv":
        tool("glslang")
    if command in ("dequantize", "check"):
        run_example("quantize", hub)
    assert run_example(command, hub) or any(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_is_one_plain_line_at_any_width(command: str) -> None:
    line = example(command)
    assert line == example(command, 40) == example(command, 120)
    assert re.fullmatch(rf"  fp8kit {command}( [\w./=-]+)*", line)  # no shell needs quotes
    assert len(line) <= 80


@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_is_cut_off_at_80_columns(command: str) -> None:
    assert "…" not in help_of(command)


def test_every_option_of_quantize_is_in_a_group() -> None:
    ungrouped = re.split(r"[╭┌]─ ", help_of("quantize").partition("─ Options ")[2])[0]
    assert re.findall(r"--[\w-]+", ungrouped) == ["--help"]
