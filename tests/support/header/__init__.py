"""Builds queries.hpp with each compiler, and puts questions to the program."""

import os
import shutil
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

# Types of several elements: each one's format, size, and whether two elements share a byte.
ROWS = {
    "fp8_e4m3_x<4>": ("e4m3fn", 4, False),
    "fp8_e5m2_x<3>": ("e5m2", 3, False),
    "fp6_e2m3_x<3>": ("e2m3fn", 3, False),
    "fp6_e3m2_x<4>": ("e3m2fn", 4, False),
    "basic_fp8<fp4_e2m1::format_type, 3>": ("e2m1fn", 3, False),
    "fp4_e2m1_x2": ("e2m1fn", 2, True),
    "fp4_e2m1_x<6>": ("e2m1fn", 6, True),
}
MX_BLOCKS = {
    "fp8_e4m3_x<32>": "e4m3fn",
    "fp8_e5m2_x<32>": "e5m2",
    "fp6_e2m3_x<32>": "e2m3fn",
    "fp6_e3m2_x<32>": "e3m2fn",
    "fp4_e2m1_x<32>": "e2m1fn",
}
NVFP4_BLOCK = "fp4_e2m1_x<16>"
ROW_TYPES = [*ROWS, *MX_BLOCKS, NVFP4_BLOCK]

# In the order of queries.hpp.
VERBS = ["encode", "decode", "limits", "encode_pair", "decode_pair", "construct", "assign"]
VERBS += ["encode_row", "decode_row", "quantize", "dequantize", "tensor_scale", "continued"]
MODES = [*ROUNDINGS, "advancing"]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int64, np.uint64, np.int32, np.uint16, np.int8, np.bool]
QUERY = np.dtype(
    [("words", "u8", 2), ("seed", "u8"), ("offset", "u8")]
    + [(name, "u1") for name in ("verb", "format", "type", "mode", "overflow", "form")],
    align=True,
)
ROW = np.dtype([("bytes", "u1", 128), ("tensor_scale", "f4"), ("unused", "u4", 3)])


def spell(
    exponent_bits, mantissa_bits, bias, nan, infinity=False, signed=True, zero=True, subnormals=True
):
    """The C++ type of a format with these fields."""
    flags = f"{infinity}, {signed}, {zero}, {subnormals}".lower()
    fields = f"{exponent_bits}, {mantissa_bits}, nan_encoding::{nan or 'none'}, {bias}, {flags}"
    return f"basic_fp8<fp8_format<{fields}>>"


def with_stand_ins(folder):
    """A copy of the header that takes a GPU's paths on the host."""
    include = shutil.copytree(fp8.get_include(), folder / "include")
    shutil.copy(HERE / "ptx_stand_ins.hpp", include / "fp8kit/detail/ptx.hpp")
    return include


def build(compiler, folder):
    """The program, and the environment that it runs in."""
    types = ", ".join(SYCL_TYPES.get(format) or spell(*format._fields) for format in FORMATS)
    rows = ", ".join(ROW_TYPES)
    (folder / "formats.hpp").write_text(f"#define FORMATS {types}\n#define ROWS {rows}\n")
    compiler, _, variant = compiler.partition(" ")
    if variant == "on a GPU":
        tool("nvidia-smi")
    path, environment = Path(tool(compiler)), dict(os.environ)
    if compiler == "icpx":
        options = [*STRICT, "-O1", "-fsycl", HERE / "sycl.cpp"]
        environment["LD_LIBRARY_PATH"] = str(path.parents[1] / "lib")
    elif compiler == "nvcc":
        include = with_stand_ins(folder) if variant == "with stand-ins" else fp8.get_include()
        options = ["-std=c++17", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
        options += [f"-I{include}", "-x", "cu", HERE / "cuda.cpp"]
        options += ["-arch=native", "-DON_DEVICE"] if variant == "on a GPU" else ["-arch=sm_80"]
    else:
        options = [*STRICT, "-O1", "-fno-exceptions", HERE / "host.cpp"]
    if variant == "with fast-math":
        options += ["-O3", "-ffast-math"]
        options += ["-ffp-contract=fast", "-march=native"] * (compiler != "icpx")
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
        return self._send(queries, type or x.dtype.type, mode, overflow, fields)

    def ask_rows(self, verb, name, x, type=None, mode=MODES[0], overflow=OVERFLOWS[0], **fields):
        """The bytes that a type in `ROW_TYPES` answers to each row of x."""
        rows = np.zeros(len(x), ROW)
        rows["bytes"][:, : x[0].nbytes] = np.ascontiguousarray(x).view(np.uint8)
        rows["tensor_scale"] = fields.pop("tensor_scale", 0)
        queries = np.zeros((ROW.itemsize // 16, len(x)), QUERY)
        queries.T["words"] = rows.view(np.uint64).reshape(len(x), -1, 2)
        queries["verb"], queries["format"] = VERBS.index("continued"), ROW_TYPES.index(name)
        queries["verb"][0] = VERBS.index(verb)
        answers = self._send(queries, type or x.dtype.type, mode, overflow, fields)
        return answers["words"].copy().view(np.uint8).reshape(len(x), -1)

    def _send(self, queries, type, mode, overflow, fields):
        """The last axis of `queries` counts the questions."""
        queries["type"] = (FLOATS + INTEGERS).index(type)
        queries["mode"], queries["overflow"] = MODES.index(mode), OVERFLOWS.index(overflow)
        for name, value in fields.items():
            queries[name] = value
        self.process.stdin.write(np.uint64(queries.size).tobytes() + queries.T.tobytes())
        self.process.stdin.flush()
        answers = np.frombuffer(self.process.stdout.read(queries.nbytes), QUERY)
        assert len(answers) == queries.size, "the program has stopped"
        return answers

    def get(self, result, *question, **fields):
        """The answers, as this type."""
        answers = self.ask(*question, **fields)["words"][:, 0]
        return answers.astype(f"u{np.dtype(result).itemsize}").view(result)
