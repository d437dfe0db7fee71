"""Builds queries.hpp with each compiler, and puts questions to the program."""

import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np

import fp8kit as fp8
from fp8kit._spec.cast import OVERFLOWS, ROUNDINGS

from support.compare import words
from support.needs import tool

HERE = Path(__file__).parent
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{fp8.get_include()}"]

SYCL_TYPES = {
    fp8.Format.of("e4m3fn"): "fp8_e4m3",
    fp8.Format.of("e5m2"): "fp8_e5m2",
    fp8.Format.of("e8m0fnu"): "fp8_e8m0",
}
FORMATS = [
    *SYCL_TYPES,
    *map(fp8.Format.of, ("e4m3fnuz", "e5m3fnu", "e2m1fn", "binary8p1se")),
    fp8.Format(4, 3, bias=147),
    fp8.Format(1, 7, bias=-126, signed=False, nan="all_ones"),
    fp8.Format(1, 3, bias=-30),
    fp8.Format(3, 2, nan="negative_zero", subnormals=False),
]

# In the order of queries.hpp.
VERBS = ["encode", "decode", "limits", "encode_pair", "decode_pair", "construct", "assign"]
MODES = [*ROUNDINGS, "advancing"]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int64, np.uint64, np.int32, np.uint16, np.int8, np.bool]
QUERY = np.dtype(
    [("words", "u8", 2), ("seed", "u8"), ("offset", "u8")]
    + [(name, "u1") for name in ("verb", "format", "type", "mode", "overflow", "form")],
    align=True,
)


def spell(
    exponent_bits, mantissa_bits, bias, nan, infinity=False, signed=True, zero=True, subnormals=True
):
    """The C++ type of a format with these fields."""
    flags = f"{infinity}, {signed}, {zero}, {subnormals}".lower()
    fields = f"{exponent_bits}, {mantissa_bits}, nan_encoding::{nan or 'none'}, {bias}, {flags}"
    return f"basic_fp8<fp8_format<{fields}>>"


def build(compiler, folder):
    """The program, and the environment that it runs in."""
    types = ", ".join(SYCL_TYPES.get(format) or spell(*format._fields) for format in FORMATS)
    (folder / "formats.hpp").write_text(f"#define FORMATS {types}\n")
    compiler, _, device = compiler.partition(" on a ")
    if device:
        tool("nvidia-smi")
    path, environment = Path(tool(compiler)), dict(os.environ)
    if compiler == "icpx":
        options = [*STRICT, "-O1", "-fsycl", HERE / "sycl.cpp"]
        environment["LD_LIBRARY_PATH"] = str(path.parents[1] / "lib")
    elif compiler == "nvcc":
        options = ["-std=c++17", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
        options += [f"-I{fp8.get_include()}", "-x", "cu", HERE / "cuda.cpp"]
        options += ["-arch=native", "-DON_DEVICE"] if device else ["-arch=sm_80"]
    else:
        options = [*STRICT, "-O1", "-fno-exceptions", HERE / "host.cpp"]
    program = folder / "program"
    subprocess.run([path, *options, f"-I{folder}", "-o", program], check=True, env=environment)
    return program, environment


class Header:
    def __init__(self, process):
        self.process = process

    def ask(self, verb, format, x, type=None, mode=MODES[0], overflow=OVERFLOWS[0], **fields):
        """One query for each value of x, or for each row of two."""
        queries = np.zeros(len(x), QUERY)
        queries["words"] = words(x).reshape(len(x), -1)
        queries["verb"], queries["format"] = VERBS.index(verb), FORMATS.index(format)
        queries["type"] = (FLOATS + INTEGERS).index(type or x.dtype.type)
        queries["mode"], queries["overflow"] = MODES.index(mode), OVERFLOWS.index(overflow)
        for name, value in fields.items():
            queries[name] = value
        self.process.stdin.write(np.uint64(len(x)).tobytes() + queries.tobytes())
        self.process.stdin.flush()
        answers = np.frombuffer(self.process.stdout.read(queries.nbytes), QUERY)
        assert len(answers) == len(x), "the program has stopped"
        return answers

    def get(self, result, *question, **fields):
        """The answers, as this type."""
        answers = self.ask(*question, **fields)["words"][:, 0]
        return answers.astype(f"u{np.dtype(result).itemsize}").view(result)
