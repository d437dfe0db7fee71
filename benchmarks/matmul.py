"""Matrix products on the CPU, beside their peers: `python benchmarks/matmul.py`.

Figures are billions of multiply-adds a second. NumPy and torch multiply float32 arrays, and
"bfloat16" is torch with that type.
"""

from collections.abc import Iterator

import numpy as np
import torch

import fp8kit as fp8

from rows import Row

BLAS = ("NumPy", "torch")


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def few_rows(w: np.ndarray, count: int, scheme: str, threads: int) -> Row:
    x, codes = normal(count, len(w)), fp8.quantize(w, scheme).T
    x_tensor, w_tensor = torch.from_numpy(x), torch.from_numpy(w)
    contenders = {
        "fp8kit": lambda: fp8.matmul(x, codes),
        "NumPy": lambda: x @ w.T,
        "torch": lambda: x_tensor @ w_tensor.T,
    }
    if count == 1:
        narrow = x_tensor.bfloat16(), w_tensor.bfloat16()
        contenders["bfloat16"] = lambda: torch.nn.functional.linear(*narrow)
    groups = [BLAS, ("bfloat16",)] if count == 1 else [BLAS]
    work = f"{count} x 8192², {scheme}"
    return Row(work, count * w.size, contenders, groups, threads)


def squares(threads: int) -> Iterator[Row]:
    x, w = normal(2, 2048, 2048)
    a, b = torch.from_numpy(x), torch.from_numpy(w)
    narrow = a.bfloat16(), b.bfloat16()
    peers = {
        "NumPy": lambda: x @ w.T,
        "torch": lambda: a @ b.T,
        "bfloat16": lambda: torch.nn.functional.linear(*narrow),
    }
    for left, right in ("channel", "channel"), ("tile", "block"), ("mxfp8", "mxfp8"):
        scaled = fp8.quantize(a, left), fp8.quantize(b, right).T
        contenders = {"fp8kit": lambda scaled=scaled: fp8.matmul(*scaled), **peers}
        yield Row(f"2048³, {left} x {right}", 2048**3, contenders, [BLAS, ("bfloat16",)], threads)


def emulation(threads: int) -> Row:
    x, w = normal(2, 1024, 1024)
    scaled = fp8.quantize(x, "tile"), fp8.quantize(w, "block").T
    contenders = {"fp8kit": lambda: fp8.matmul(*scaled, accumulator="hopper", promote_every=128)}
    return Row("1024³ as Hopper", 1024**3, contenders, [], threads)


def rows(threads: int) -> Iterator[Row]:
    w = normal(8192, 8192)
    yield few_rows(w, 1, "channel", threads)
    yield few_rows(w, 1, "mxfp8", threads)
    yield from (few_rows(w, count, "block", threads) for count in (1, 4, 16, 64))
    yield from squares(threads)
    yield emulation(threads)


if __name__ == "__main__":
    fp8.show_config()
    for threads in (1, 2):
        print(f"\nThreads: {threads}\n\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
        for row in rows(threads):
            row.pause = 0.2 * (threads > 1)
            row.measure()
            print(row.markdown(), flush=True)
