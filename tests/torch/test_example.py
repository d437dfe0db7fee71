"""A short run of examples/train_transformer.py, on the project's licence."""

import math
import runpy
from types import SimpleNamespace

import pytest
import torch

import fp8kit.torch

from support.needs import ROOT

TEXT = ROOT / "LICENSE"
PRESETS = ("current", "delayed", "rowwise", "blockwise", "mxfp8")
example = SimpleNamespace(**runpy.run_path(ROOT / "examples" / "train_transformer.py"))


def run(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["train_transformer.py", *map(str, arguments)])
    example.main()


@pytest.mark.heavy
def test_recipes_learn_as_float32_does_and_the_control_does_not():
    text, steps = torch.tensor(list(TEXT.read_bytes()), dtype=torch.uint8), 16
    curves = {
        name: example.train(example.build(name, 0), text, steps, 0)
        for name in ("float32", *PRESETS, *example.NVFP4, "unscaled")
    }
    final = {name: curve[steps] for name, curve in curves.items()}
    assert final["float32"] < curves["float32"][2] < math.log(256)
    assert len(set(final.values())) == len(final)
    for name in PRESETS:
        assert final[name] == pytest.approx(final["float32"], rel=0.005), name
    for name in example.NVFP4:
        assert final[name] == pytest.approx(final["float32"], rel=0.02), name
    assert final["unscaled"] > 1.03 * final["float32"]


def test_contenders_start_alike_and_convert_the_same_layers():
    def layers(model, kind):
        return [name for name, layer in model.named_modules() if isinstance(layer, kind)]

    plain, scaled, control = (example.build(name, 1) for name in ("float32", "mxfp8", "unscaled"))
    in_blocks = [name for name in layers(plain, torch.nn.Linear) if name.startswith("blocks.")]
    assert len(in_blocks) == 8
    assert layers(scaled, fp8kit.torch.Linear) == in_blocks
    assert layers(control, example.UnscaledLinear) == in_blocks
    for model in (scaled, control):
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_held_out_text_is_never_trained_on():
    text = torch.tensor([1] * 900 + [2] * 100, dtype=torch.uint8)
    model, seen = example.build("float32", 0), {True: set(), False: set()}
    model.register_forward_pre_hook(lambda m, x: seen[m.training].update(x[0].unique().tolist()))
    example.train(model, text, 2, 0)
    assert seen == {True: {1}, False: {2}}


def test_the_table_for_the_shortest_file(monkeypatch, tmp_path, capsys):
    (path := tmp_path / "latin-1.txt").write_bytes("café ".encode("latin-1") * 130)
    run(monkeypatch, path, "--steps", 2, "--seeds", 2, "--recipes", "unscaled")
    table, progress = capsys.readouterr()
    rows = [[cell.strip(" %") for cell in line.split("|")[1:5]] for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == ["float32", "unscaled"]
    losses = torch.tensor([float(line.split()[-1]) for line in progress.splitlines()]).view(2, 2)
    for row, (a, b) in zip(rows, losses, strict=True):
        mean = (a + b) / 2
        expected = [mean, 100 * (mean / losses[0].mean() - 1), 100 * abs(a - b) / mean]
        assert list(map(float, row[1:])) == pytest.approx(list(map(float, expected)), abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "cannot read absent.txt: No such file"),
        (["short.txt"], "short.txt is too short: 649 bytes, of at least 650"),
        ([TEXT, "--seeds", 0], "must be at least 1"),
        ([TEXT, "--chart", "absent/curves.png"], "error: --chart"),
    ],
)
def test_bad_input(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("x" * 649)
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, *arguments)
    assert message in capsys.readouterr().err
