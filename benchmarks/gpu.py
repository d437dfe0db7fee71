"""Casts and scaling on a GPU, beside a device copy and torch.compile: `python benchmarks/gpu.py`.

Bandwidth counts each input and each result once. Every call allocates its result, and is timed from
Python with device events. The contenders of a row take turns, and each is given its median.
"""

import statistics
from collections.abc import Callable

import torch

import fp8kit as fp8

SIDE = 16384
E4M3 = torch.float8_e4m3fn


@torch.compile
def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


@torch.compile(dynamic=False)
def scaled(x: torch.Tensor, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.view(SIDE // rows, rows, SIDE // columns, columns).float()
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(E4M3), scale


@torch.compile
def mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.view(SIDE, -1, 32).float()
    exponent = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, 127)
    return (blocks * torch.exp2(-exponent)).to(E4M3), (exponent + 127).to(torch.uint8)


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(10):
        for call, record in zip(calls, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()
            start.record()
            for _ in range(20):
                call()
            end.record()
            end.synchronize()
            record.append(start.elapsed_time(end) / 20)
    return [statistics.median(record) for record in times]


def main() -> None:
    x = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    q, tiled = fp8.cast(x, "e4m3fn"), fp8.quantize(x, "tile")
    stochastic = {"rounding": "stochastic", "seed": 0}
    # The input, our call, torch.compile's, and the least share of a copy's bandwidth.
    rows = {
        "Cast to e4m3fn": (x, lambda: fp8.cast(x, "e4m3fn"), lambda: cast(x, E4M3), 0.9),
        "Cast to e5m2": (x, lambda: fp8.cast(x, "e5m2"), lambda: cast(x, torch.float8_e5m2), 0.9),
        "Cast from e4m3fn": (q, lambda: fp8.cast(q, x.dtype), lambda: cast(q, x.dtype), 0.9),
        "Stochastic cast": (x, lambda: fp8.cast(x, "e4m3fn", **stochastic), None, 0.7),
        "`tile` quantize": (x, lambda: fp8.quantize(x, "tile"), lambda: scaled(x, 1, 128), 0.9),
        "`mxfp8` quantize": (x, lambda: fp8.quantize(x, "mxfp8"), lambda: mxfp8(x), 0.9),
        "Cast to e4m3fnuz, in integers": (x, lambda: fp8.cast(x, "e4m3fnuz"), None, None),
        "`channel` quantize": (x, lambda: fp8.quantize(x), lambda: scaled(x, 1, SIDE), None),
        "`block` quantize": (
            x,
            lambda: fp8.quantize(x, "block"),
            lambda: scaled(x, 128, 128),
            None,
        ),
        "`tensor` quantize": (
            x,
            lambda: fp8.quantize(x, "tensor"),
            lambda: scaled(x, SIDE, SIDE),
            None,
        ),
        "`tile` dequantize": (tiled, lambda: fp8.dequantize(tiled, dtype=x.dtype), None, None),
    }
    fp8.show_config()
    print(torch.cuda.get_device_name())
    print(
        "\n| Work | ms | TB/s | Of a copy's bandwidth | torch.compile, ms |\n|---|---|---|---|---|"
    )
    for work, (source, ours, theirs, target) in rows.items():
        copy, mine, *peer = milliseconds(*filter(None, (x.clone, ours, theirs)))
        rate, limit = (source.nbytes + ours().nbytes) / mine / 1e9, 2 * x.nbytes / copy / 1e9
        verdict = (
            f" ({'target' if rate >= target * limit else '**short of**'} {target})"
            if target
            else ""
        )
        beside = f"{peer[0]:.3f}" if peer else ""
        print(f"| {work} | {mine:.3f} | {rate:.2f} | {rate / limit:.2f}{verdict} | {beside} |")
    print(f"A device copy: {limit:.2f} TB/s")


if __name__ == "__main__":
    main()
