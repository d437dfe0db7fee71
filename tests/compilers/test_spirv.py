"""Arguments, missing tools, and the examples."""

import doctest
import re
import sysconfig

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit.compilers import spirv
from fp8kit.compilers.spirv import _macros

from support import roundings, vulkan
from support.needs import ROOT, tool

NATIVE = {"form": "native"}


@pytest.mark.parametrize("function", [spirv.glsl, spirv.binary])
@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        (
            "float32",
            "float16",
            {},
            "between a format of at most 8 bits and one of float16, bfloat16, float32",
        ),
        ("e5m2", "e4m3fn", {}, "got float8_e5m2 to float8_e4m3fn"),
        ("float64", "e5m2", {}, "got float64 to float8_e5m2"),
        ("e5m2", "int32", {}, "got float8_e5m2 to int32"),
        ("float32", "e4m3", {}, "ambiguous"),
        ("float32", "e5m2", {"rounding": "up"}, "rounding must be one of"),
        ("float32", "e5m2", {"overflow": "wrap"}, "overflow must be one of"),
        ("float32", "e5m2", {"form": True}, "form must be one of 'portable', 'native'"),
        ("e5m2", "float16", {"rounding": "toward_zero"}, "widening to float16 takes no"),
        ("e5m2", "float32", {"overflow": "saturate"}, "widening to float32 takes no"),
        ("float32", "e4m3fnuz", NATIVE, "lacks the format 'float8_e4m3fnuz'.*portable"),
        ("float8_e4m3", "float32", NATIVE, "lacks the format 'float8_e4m3'"),
        (fp8.Format(5, 2, bias=14), "float32", NATIVE, "lacks the format 'float8_e5m2b14'"),
        ("float32", "e5m2", NATIVE | {"rounding": "toward_zero"}, "lacks the rounding"),
        ("float32", "e5m2", NATIVE | {"overflow": "propagate"}, "lacks the overflow 'propagate'"),
    ],
)
def test_refusals(function, source, target, options, message):
    with pytest.raises(ValueError, match=message):
        function(source, target, **options)


def test_a_rounding_that_the_shader_lacks_does_not_compile(monkeypatch):
    tool("glslang")
    roundings.add_one(monkeypatch)
    monkeypatch.setattr(_macros, "ROUNDINGS", (*_macros.ROUNDINGS, roundings.NEW))
    with pytest.raises(OSError, match="unknown rounding"):
        spirv.binary("float32", "e5m2", rounding=roundings.NEW)


def test_dtypes_and_spellings_are_taken():
    text = spirv.glsl("bfloat16", "e4m3fn", **NATIVE)
    assert spirv.glsl(ml_dtypes.bfloat16, "Float8E4M3EXT", **NATIVE) == text
    assert spirv.glsl(np.dtype(ml_dtypes.bfloat16), ml_dtypes.float8_e4m3fn, **NATIVE) == text


def test_a_formats_name_stays_in_its_comment():
    named = spirv.glsl("float32", fp8.Format(5, 2, name="two\nlines é\\"), **NATIVE)
    assert named.isascii()
    assert named.splitlines()[2:] == spirv.glsl("float32", "e5m2", **NATIVE).splitlines()[2:]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder that programs are found in."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "absent"))
    return tmp_path


def test_without_glslang_the_error_says_what_to_install(programs):
    assert "void main()" in spirv.glsl("float32", "e5m2")
    with pytest.raises(FileNotFoundError, match=r"conda-forge glslang.*glslang-tools"):
        spirv.binary("float32", "e5m2")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        # As glslang 12 words it.
        ("'#extension' : extension not supported: GL_EXT_float_e4m3", "too old.*conda-forge"),
        ("out of memory", "failed with status 2:\nout of memory"),
    ],
)
def test_a_failure_of_glslang_is_explained(programs, output, message):
    program = programs / "glslangValidator"
    program.write_text(f'#!/bin/sh\necho "{output}"\nexit 2\n')
    program.chmod(0o755)
    with pytest.raises(OSError, match=message):
        spirv.binary("float32", "e5m2", **NATIVE)


@pytest.mark.parametrize("name", spirv.__all__)
def test_docstrings(name):
    if name == "binary":
        tool("glslang")
    [example] = doctest.DocTestFinder().find(getattr(spirv, name), globs=vars(spirv))
    assert doctest.DocTestRunner().run(example) == (0, 1)


def test_the_manuals_example(capsys):
    tool("glslang")
    vulkan.device()
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/spirv.md").read_text(), re.DOTALL)
    exec(code, {})
    assert f"  # {capsys.readouterr().out}" in code
