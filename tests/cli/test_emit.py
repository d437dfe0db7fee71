import numpy as np
import pytest
from typer.testing import CliRunner

import fp8kit as fp8
from fp8kit.cli import _app
from fp8kit.compilers import spirv

from support import fp4, inputs
from support.commands import command
from support.compare import assert_same_bytes
from support.compare import words as words_of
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


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("line", "scheme", "options"),
    [
        ("nvfp4", "nvfp4", {}),
        ("mxfp4", "mxfp4", {"rounding": "stochastic", "seed": 5}),
        (
            "mxfp4 --format e2m3fn --scale-rule floor",
            fp8.Scheme("e2m3fn", (1, 32), scale_format="e8m0fnu", scale_rule="floor"),
            {},
        ),
        ("channel --format binary8p4se", fp8.Scheme.of("channel", format="binary8p4se"), {}),
    ],
)
def test_a_scheme_in_stablehlo(line, scheme, options, runner):
    x = fp4.hard((7, 32))
    expected, seed = fp8.quantize(x, scheme, **options), [np.uint32([5, 0])] * bool(options)
    text = emit(
        f"stablehlo {line} --shape 7x32 --rounding {options.get('rounding', 'nearest_even')}"
    )
    parts = RUNNERS[runner](text, x, *seed)
    wanted = [expected.data, expected.scale, expected.tensor_scale]
    for actual, part in zip(parts, (each for each in wanted if each is not None), strict=True):
        assert_same_bytes(actual, part)
    (values,) = RUNNERS[runner](emit(f"stablehlo {line} --to float32 --shape 7x32"), *parts)
    assert_same_bytes(values, fp8.dequantize(expected))


def columns(line):
    header, *rows = (row.split(",") for row in emit(f"vectors {line}").split())
    cells = dict(zip(header, zip(*rows, strict=True), strict=True))
    return {
        name: np.array([float(c) if name == "value" else int(c, 0) for c in cells[name]])
        for name in header
    }


@pytest.mark.parametrize(
    "line",
    [
        "nvfp4",
        "mxfp4 --rounding stochastic --seed 3",
        "mxfp8 --from bfloat16 --to float16",
        "tile --from float16",
    ],
)
def test_a_schemes_vectors_are_what_the_kernels_give(line):
    name, *words = line.split()
    given, table = dict(zip(words[::2], words[1::2], strict=True)), columns(line)
    source, scheme = fp8.Format.of(given.get("--from", "float32")), fp8.Scheme.of(name)
    options = {"rounding": "stochastic", "seed": 3} if "--seed" in given else {}
    assert {np.inf, 0, source.max, source.smallest_subnormal} < set(np.abs(table["value"]))
    for number in np.unique(table["array"]):
        part = {
            key: cells[table["array"] == number].reshape(-1, scheme.block[1])
            for key, cells in table.items()
        }
        x = part["bits"].astype(source._code_type).view(source.dtype)
        np.testing.assert_array_equal(x.astype(float), part["value"])
        q = fp8.quantize(x, scheme, **options)
        assert (words_of(fp8.unpack(q.data) if scheme.packed else q.data) == part["code"]).all()
        assert (words_of(q.scale) == part["scale"]).all()
        assert (
            words_of(fp8.dequantize(q, dtype=given.get("--to", "float32"))) == part["dequantized"]
        ).all()
        assert q.tensor_scale is None or (words_of(q.tensor_scale) == part["tensor_scale"]).all()
    assert len(set(table["code"])) >= np.isfinite(scheme.format.values).sum() * 0.9


def test_widening_and_format_to_format_vectors_agree_with_ml_dtypes():
    for name, target in ("e8m0fnu", "float16"), ("e4m3fnuz", "bfloat16"), ("e2m1fn", "float64"):
        table, format = columns(f"{name} --to {target}"), fp8.Format.of(name)
        with np.errstate(over="ignore"):
            expected = table["code"].astype("u1").view(format.dtype).astype("f4").astype(target)
        assert len(expected) == 2**format.bits
        assert words_of(expected).astype(float).tolist() == table["bits"].astype(float).tolist()
    table = columns("e4m3fn --from e5m2")
    x = table["bits"].astype("u1").view(fp8.Format.of("e5m2").dtype).astype("f4")
    assert_same_bytes(table["code"].astype("u1"), x.astype(fp8.Format.of("e4m3fn").dtype))
    assert (len(x), len(columns("e2m1fn --from e5m2")["code"])) == (256, 250)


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
        ("vectors e5m2 --from int8", "must be one of"),
        ("glsl nvfp4", "is a scheme"),
        ("vectors nvfp4 --overflow nonfinite", "always saturate"),
        ("vectors e5m2 -o absent/vectors.csv", "No such file"),
    ],
)
def test_refusals(line, cause, tmp_path):
    done = command("emit", *line.split(), cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("fp8kit: error:")
    assert cause in done.stderr
