"""One product by quantized weights, beside its peers, as a row of a table."""

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

import fp8kit as fp8

import ggml
from rows import Row

BLAS = ("NumPy", "torch")


@functools.cache
def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.cache
def _quantized(width: int, scheme: str) -> fp8.ScaledArray:
    return fp8.quantize(normal(width, width), scheme).T


@functools.cache
def _in_ggml(width: int, type: str, threads: int):
    return ggml.product(normal(width, width), type, threads)


def left_factor(rows: int, width: int, kind: str) -> np.ndarray | fp8.ScaledArray:
    """`kind` is a wide type or a scheme."""
    x = normal(1, rows, width)[0]
    wide = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
    return x.astype(wide[kind]) if kind in wide else fp8.quantize(x, kind)


def ours(rows: int, width: int, left: str, scheme: str):
    return functools.partial(fp8.matmul, left_factor(rows, width, left), _quantized(width, scheme))


def blas(rows: int, width: int) -> dict:
    x, w = left_factor(rows, width, "float32"), normal(width, width)
    tensors = torch.from_numpy(x), torch.from_numpy(w)
    return {"NumPy": lambda: x @ w.T, "torch": lambda: torch.nn.functional.linear(*tensors)}


def product(
    rows: int, width: int, left: str, scheme: str, threads: int, peers: Sequence[str] = ()
) -> Row:
    """Rows times a square of weights. `peers` may name "bfloat16", and types of ggml."""
    contenders = {"fp8kit": ours(rows, width, left, scheme), **blas(rows, width)}
    x = left_factor(rows, width, "float32")
    for peer in peers:
        if peer == "bfloat16":
            narrow = [torch.from_numpy(each).bfloat16() for each in (x, normal(width, width))]
            contenders[peer] = functools.partial(torch.nn.functional.linear, *narrow)
        elif not ggml.missing():
            contenders[peer] = _in_ggml(width, peer, threads)(x)
    groups = [BLAS, *((peer,) for peer in peers if peer in contenders)]
    work = f"{rows} x {width}², {left} x {scheme}"
    return Row(work, rows * width * width, contenders, groups, threads)


def describe_machine() -> None:
    fp8.show_config()
    print("ggml:", ggml.missing() or ggml.features())
