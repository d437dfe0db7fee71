import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.cli import _app
from fp8kit.compilers import spirv

from support import inputs
from support.compare import assert_same_bytes
from support.needs import tool
from support.stablehlo import RUNNERS


def emit(line):
    done = CliRunner().invoke(_app, ["emit", *line.split()], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("name", "type"), [("e5m2fnuz", "f8E5M2FNUZ"), ("binary8p4se", "ui8")])
def test_stablehlo_runs(name, type, runner):
    x = inputs.edges(fp8.Format.of(name), np.float32)[::12][:120].reshape(3, 40)
    text = emit(f"stablehlo {name} --rounding stochastic --overflow saturate --shape 3x40")
    assert f"-> (tensor<3x40x{type}>" in text
    (codes,) = RUNNERS[runner](text, x, np.uint32([5, 1]))
    mode = {"rounding": "stochastic", "overflow": "saturate", "seed": 2**32 + 5}
    assert_same_bytes(codes, fp8.encode(x, name, **mode))
    (values,) = RUNNERS[runner](emit(f"stablehlo {name} --to float32 --shape 3x40"), codes)
    assert_same_bytes(values, fp8.decode(codes, name))


def test_shaders(tmp_path):
    tool("glslang")
    line, options = "e5m2 --from float16 --form native", {"form": "native"}
    assert emit(f"glsl {line}") == spirv.glsl("float16", "e5m2", **options)
    emit(f"spirv {line} -o {tmp_path}/cast.spv")
    assert (tmp_path / "cast.spv").read_bytes() == spirv.binary("float16", "e5m2", **options)


def test_vectors_agree_with_ml_dtypes():
    header, *rows = (line.split(",") for line in emit("vectors e4m3fn --from float16").split())
    bits, codes = ([int(row[header.index(name)], 16) for row in rows] for name in ("bits", "code"))
    with np.errstate(all="ignore"):
        expected = np.uint16(bits).view(np.float16).astype(fp8.Format.of("e4m3fn").dtype)
    assert_same_bytes(np.uint8(codes), expected)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("glsl e4m3", "ambiguous"),
        ("glsl e3m4 --form native", "lacks the format"),
        ("stablehlo e5m2 --to float32 --rounding toward_zero", "--to widens"),
        ("stablehlo e5m2 --shape 8,128", "such as 8x128"),
        ("vectors e5m2 --from int8", "--from must be one of"),
        ("vectors e5m2 -o absent/vectors.csv", "No such file"),
    ],
)
def test_refusals(line, cause, tmp_path):
    command = [sys.executable, "-m", "fp8kit", "emit", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("fp8kit: error:")
    assert cause in done.stderr
