"""Casts, scaling, products and training on a GPU, beside peers: `python benchmarks/gpu.py`.

Bandwidth counts each input and each result once. Every call allocates its result, and is timed from
Python with device events. The contenders of a row take turns, and each is given its median.
"""

import statistics
from collections.abc import Callable
from unittest import mock

import torch

import fp8kit as fp8
from fp8kit._backends.triton import cards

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


def milliseconds(*calls: Callable[[], object], repeats: int = 20) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(10):
        for call, record in zip(calls, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()
            start.record()
            for _ in range(repeats):
                call()
            end.record()
            end.synchronize()
            record.append(start.elapsed_time(end) / repeats)
    return [statistics.median(record) for record in times]


def verdict(ratio: float, target: float | None) -> str:
    if target is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'target' if ratio >= target else '**short of**'} {target})"


def products() -> None:
    x, w = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    tile, block = fp8.quantize(x, "tile"), fp8.quantize(w, "block").T
    a, b, one = x.to(E4M3), w.to(E4M3).T, torch.ones((), device="cuda")
    ours, scaled_mm, bf16 = milliseconds(
        lambda: fp8.matmul(tile, block, accumulator="native", dtype=x.dtype),
        lambda: torch._scaled_mm(a, b, one, one, out_dtype=x.dtype),
        lambda: x @ w.T,
    )
    print("\n| Work | ms | TFLOP/s | Of `_scaled_mm`'s speed | Of bf16's |\n|---|---|---|---|---|")
    ratios = f"{verdict(scaled_mm / ours, 0.8)} | {verdict(bf16 / ours, 1.3)}"
    print(f"| `tile` x `block`, 8192³ | {ours:.3f} | {2 * 8192**3 / ours / 1e9:.0f} | {ratios} |")
    others = ((64, 128), 4), ((64, 256), 3), ((128, 128), 3), ((128, 128), 4)
    for shape, stages in others if cards.card_of(x.device).has_fp8 else ():
        card = cards.card_of(x.device)._replace(tile=shape, stages=stages)
        with mock.patch.object(cards, "card_of", lambda _, card=card: card):
            (other,) = milliseconds(
                lambda: fp8.matmul(tile, block, accumulator="native", dtype=x.dtype)
            )
        print(f"| The same, in tiles of {shape} and {stages} stages | {other:.3f} | | | |")


def training() -> None:
    x = torch.randn(16384, 8192, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    gradient, options = torch.randn_like(x), {"bias": False, "device": "cuda", "dtype": x.dtype}

    def step(layer: torch.nn.Linear) -> Callable[[], object]:
        return lambda: torch.autograd.grad(layer(x), (x, layer.weight), gradient)

    plain = step(torch.nn.Linear(8192, 8192, **options))
    print("\n| `Linear`, forward and backward | ms | Of bf16's speed |\n|---|---|---|")
    for recipe in ("current", "delayed", "rowwise", "blockwise", "mxfp8"):
        layer = fp8.torch.Linear(8192, 8192, **options, recipe=recipe)
        ours, bf16 = milliseconds(step(layer), plain, repeats=5)
        print(f"| `{recipe}` | {ours:.2f} | {verdict(bf16 / ours, 1.3)} |")


def conversions() -> None:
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
    print(
        "\n| Work | ms | TB/s | Of a copy's bandwidth | torch.compile, ms |\n|---|---|---|---|---|"
    )
    for work, (source, ours, theirs, target) in rows.items():
        copy, mine, *peer = milliseconds(*filter(None, (x.clone, ours, theirs)))
        rate, limit = (source.nbytes + ours().nbytes) / mine / 1e9, 2 * x.nbytes / copy / 1e9
        beside = f"{peer[0]:.3f}" if peer else ""
        if peer and target:
            beside += f": {verdict(peer[0] / mine, 1)}"
        print(f"| {work} | {mine:.3f} | {rate:.2f} | {verdict(rate / limit, target)} | {beside} |")
    print(f"A device copy: {limit:.2f} TB/s")


if __name__ == "__main__":
    fp8.show_config()
    print(torch.cuda.get_device_name())
    products()
    training()
    conversions()
