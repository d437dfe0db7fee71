"""The scalar code under the C++ header, with formats and modes chosen at run time."""

import subprocess

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import settings
from fp8kit._spec.cast import make_cast

from support import inputs, oracle
from support.compare import assert_same_bytes
from support.needs import tool

PROGRAM = """
#include <cstdio>
#include <fp8kit/fp8.hpp>

using namespace fp8kit::detail;

int main() {
  struct { Cast cast; std::uint32_t bits, index; } in;
  while (std::fread(&in, sizeof in, 1, stdin)) {
    const auto code = encode_float32(in.bits, in.cast, random_bits(9, in.index));
    const std::uint32_t out[] = {code, decode_float32(code, in.cast.format)};
    std::fwrite(out, sizeof out, 1, stdout);
  }
}
"""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_scalar_functions_give_the_references_bytes(compiler, tmp_path):
    include, program = fp8.get_include(), tmp_path / "program"
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-fno-exceptions", f"-I{include}"]
    command = [tool(compiler), *flags, "-xc++", "-", "-o", program]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    stream = oracle.random_bits(9, 0, (4000,))
    for format in inputs.WITH_DTYPE + inputs.UNUSUAL:
        x = inputs.edges(format, np.float32)
        records = np.zeros(len(x), [("cast", "V32"), ("x", "f4"), ("index", "u4")])
        records["x"], records["index"] = x, np.arange(len(x))
        for mode in oracle.MODES:
            cast = make_cast(format, *mode)
            records["cast"] = settings.pack("encode", cast, "float32", True, "uint8", None)[4:36]
            output = subprocess.check_output([program], input=records.tobytes())
            codes, values = np.frombuffer(output, np.uint32).reshape(-1, 2).T
            expected = oracle.encode(x, format, *mode, stream[: len(x)])
            assert_same_bytes(codes.astype(np.uint8), expected, x, f"{format} {mode}")
            assert_same_bytes(values, format.values[expected].astype(np.float32))
