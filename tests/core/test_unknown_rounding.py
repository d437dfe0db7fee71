"""A rounding that is new to a path fails there, and is not taken for another."""

import shutil
import subprocess

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends import choose
from fp8kit._spec import reference

from support import roundings
from support.needs import tool

X = np.float32([1.1, -1.1])

PROGRAM = """
#include <cstdlib>
#include <fp8kit/fp8.hpp>

int main(int, char** arguments) {
  return fp8kit::fp8_e4m3(1.1f, fp8kit::rounding(std::atoi(arguments[1]))).vals[0];
}
"""


@pytest.mark.parametrize("value", [1.1, -1.1, 1e300])
def test_the_reference(value):
    with pytest.raises(AssertionError, match=roundings.NEW):
        reference.encode(value, fp8.Format.of("e4m3fn"), roundings.NEW)


@pytest.mark.parametrize(("backend", "error"), [(None, KeyError), ("portable", AssertionError)])
def test_the_back_ends(backend, error, monkeypatch):
    roundings.add_one(monkeypatch)
    monkeypatch.setattr(choose, "forced", backend)
    with pytest.raises(error, match=roundings.NEW):
        fp8.encode(X, "e4m3fn", rounding=roundings.NEW)


def test_the_header_traps_at_run_time(tmp_path):
    command = [tool("g++"), "-std=c++17", f"-I{fp8.get_include()}", "-xc++", "-"]
    subprocess.run(command, input=PROGRAM, text=True, check=True, cwd=tmp_path)
    known, unknown = (subprocess.run(["./a.out", mode], cwd=tmp_path) for mode in ("0", "7"))
    assert known.returncode == 0x39
    assert unknown.returncode < 0  # a signal


def test_the_header_does_not_compile_with_a_rounding_that_has_no_rule(tmp_path):
    include = shutil.copytree(fp8.get_include(), tmp_path / "include")
    header = include / "fp8kit" / "detail" / "format.hpp"
    header.write_text(header.read_text().replace("stochastic,", f"stochastic, {roundings.NEW},"))
    flags = ["-std=c++17", "-fsyntax-only", "-Werror=switch", f"-I{include}", "-xc++", "-"]
    done = subprocess.run([tool("g++"), *flags], input=PROGRAM, text=True, capture_output=True)
    assert done.returncode
    assert roundings.NEW in done.stderr
