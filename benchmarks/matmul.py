"""Matrix products on the CPU, beside their peers: `python benchmarks/matmul.py`.

Figures are billions of multiply-adds a second. NumPy and torch multiply float32 arrays.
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
    work = f"{count} x 8192², {scheme}"
    return Row(work, count * w.size, contenders, {BLAS: 2.5 if count == 1 else 1}, threads)


def squares(threads: int) -> Iterator[Row]:
    x, w = normal(2, 2048, 2048)
    for library, (a, b) in {"NumPy": (x, w), "torch": map(torch.from_numpy, (x, w))}.items():
        scaled = fp8.quantize(a, "tile"), fp8.quantize(b, "block").T
        contenders = {
            "fp8kit": lambda scaled=scaled: fp8.matmul(*scaled),
            library: lambda a=a, b=b: a @ b.T,
        }
        yield Row(f"2048³, {library} arrays", 2048**3, contenders, {(library,): 0.9}, threads)


def emulation(threads: int) -> Row:
    x, w = normal(2, 1024, 1024)
    scaled = fp8.quantize(x, "tile"), fp8.quantize(w, "block").T
    contenders = {"fp8kit": lambda: fp8.matmul(*scaled, accumulator="hopper", promote_every=128)}
    return Row(f"1024³ as Hopper (target {threads})", 1024**3, contenders, {}, threads)


def rows(threads: int) -> Iterator[Row]:
    w = normal(8192, 8192)
    yield few_rows(w, 1, "channel", threads)
    yield from (few_rows(w, count, "block", threads) for count in (1, 2, 4, 8, 16, 32, 64))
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
