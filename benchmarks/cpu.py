"""Casts and scaling on the CPU, beside their peers: `python benchmarks/cpu.py`.

Every call allocates its result. Figures are billions of elements a second.
"""

import statistics
import subprocess
import sys
import timeit

import apytypes
import ml_dtypes
import numkong
import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import fp8kit as fp8

from rows import Row

LARGE, SMALL = 1 << 25, 1 << 18
E4M3 = ml_dtypes.float8_e4m3fn


def normal(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size, np.float32).reshape(-1, 4096)


def cast_rows(size: int, label: str) -> list[Row]:
    x = normal(size)
    q, theirs = x.astype(E4M3), numkong.astype(x, "e4m3")
    tensor = torch.from_numpy(x)
    narrow_tensor = tensor.to(torch.float8_e4m3fn)
    narrowing = {
        "fp8kit": lambda: fp8.cast(x, "e4m3fn"),
        "torch": lambda: tensor.to(torch.float8_e4m3fn),
        "NumKong": lambda: numkong.astype(x, "e4m3"),
        "ml_dtypes": lambda: x.astype(E4M3),
        "limit": lambda: x.view("i4").astype("u1"),
    }
    widening = {
        "fp8kit": lambda: fp8.cast(q, "float32"),
        "torch": narrow_tensor.float,
        "NumKong": lambda: numkong.astype(theirs, "float32"),
        "ml_dtypes": lambda: q.astype(np.float32),
        "limit": lambda: np.full(size, 1, np.float32),
    }
    groups = [("torch", "NumKong", "ml_dtypes"), ("limit",)]
    return [
        Row(f"float32 to FP8{label}", size, narrowing, groups),
        Row(f"FP8 to float32{label}", size, widening, groups),
    ]


def beside_torch(work: str, x: torch.Tensor, threads: int) -> Row:
    contenders = {
        "fp8kit": lambda: fp8.cast(x, "e4m3fn"),
        "torch": lambda: x.to(torch.float8_e4m3fn),
    }
    return Row(work, LARGE, contenders, [("torch",)], threads)


@torch.compile
def tile_in_torch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.view(len(x), -1, 128)
    scale = blocks.abs().amax(-1, keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn), scale


def rows() -> list[Row]:
    x = normal(LARGE)
    tensor, exact = torch.from_numpy(x), apytypes.APyFloatArray.from_array(x, 8, 23)
    plain = {"our cast": lambda: fp8.cast(x, "e4m3fn")}
    stochastic = {
        "fp8kit": lambda: fp8.cast(x, "e4m3fn", rounding="stochastic", seed=0),
        "APyTypes": lambda: exact.cast(4, 3, 7, apytypes.QuantizationMode.STOCH_WEIGHTED),
    }
    tile = {
        "fp8kit": lambda: fp8.quantize(x, "tile"),
        "torch.compile": lambda: tile_in_torch(tensor),
    }
    mxfp8 = {
        "fp8kit": lambda: fp8.quantize(x, "mxfp8"),
        "torchao": lambda: to_mx(tensor, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL),
    }
    return [
        *cast_rows(LARGE, ""),
        *cast_rows(SMALL, ", 2^18"),
        beside_torch("bfloat16 to FP8", tensor.bfloat16(), 1),
        beside_torch("float32 to FP8, two threads", tensor, 2),
        Row("Stochastic rounding", LARGE, stochastic | plain, [("our cast",)]),
        Row("tile quantize", LARGE, tile | plain, [("our cast",)]),
        Row("mxfp8 quantize", LARGE, mxfp8 | plain, [("our cast",)]),
    ]


def print_latencies() -> None:
    x, tensor = np.ones(16, np.float32), torch.ones(16)
    calls = {
        "Tensor.to": lambda: tensor.to(torch.float8_e4m3fn),
        "fp8kit, NumPy": lambda: fp8.cast(x, "e4m3fn"),
        "fp8kit, torch": lambda: fp8.cast(tensor, "e4m3fn"),
    }
    rounds = [[timeit.timeit(call, number=1000) for call in calls.values()] for _ in range(101)]
    medians = np.median(rounds, 0)
    for name, seconds in zip(calls, medians, strict=True):
        print(f"A 16-element cast, {name}: {seconds * 1e3:.1f} µs, {seconds / medians[0]:.2f}x")
    code = (
        "import numpy, time; t = time.perf_counter(); import fp8kit; print(time.perf_counter()-t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(11)]
    print(f"import fp8kit, after NumPy: {statistics.median(times) * 1e3:.0f} ms")


if __name__ == "__main__":
    fp8.show_config()
    print("\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
    for row in rows():
        row.measure()
        print(row.markdown(), flush=True)
    print_latencies()
