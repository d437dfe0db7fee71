"""Compiles the kernels behind some calls for a GPU that is not there, and prints their assembly.

It is a program because Triton cannot compile in a process that uses its interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import fp8kit as fp8
from fp8kit._backends.triton import backend, cards

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CARDS = {
    "sm_80": cards.nvidia((8, 0)),
    "sm_90": cards.nvidia((9, 0)),
    "gfx942": cards.amd("gfx942"),
}
X = torch.empty(1024, 1024, dtype=torch.bfloat16)
TILE, BLOCK, MX = (fp8.quantize(X.zero_(), name) for name in ("tile", "block", "mxfp8"))
NATIVE = {"accumulator": "native"}
CALLS = {
    "tile by block": lambda: fp8.matmul(TILE, BLOCK.T, **NATIVE, bias=X[0], dtype="bfloat16"),
    "transposed": lambda: fp8.matmul(BLOCK.T, TILE.T, **NATIVE),
    "mxfp8 product": lambda: fp8.matmul(MX, MX.T, **NATIVE, dtype="float16"),
    "columns": lambda: fp8.quantize(X, fp8.Scheme(block=(128, 1))),
    "e4m3fn": lambda: fp8.cast(X, "e4m3fn"),
    "e5m2": lambda: fp8.cast(X, "e5m2"),
    "stochastic": lambda: fp8.cast(X, "e4m3fn", rounding="stochastic", seed=1),
    "round": lambda: fp8.round(X.double(), "binary8p3ue", rounding="toward_positive"),
    "integers": lambda: fp8.encode(X.long(), "e8m0fnu", rounding="stochastic", offset=3),
    "widen": lambda: fp8.cast(X.to(torch.float8_e4m3fn), "bfloat16"),
    "given": lambda: fp8.quantize(X, fp8.Scheme(scale_format="float16"), scale=torch.ones(())),
    "batched": lambda: fp8.quantize(X.view(4, 256, 1024), fp8.Scheme(block=(3, 5, 24))),
    "dequantize": lambda: fp8.dequantize(fp8.quantize(X, "block"), dtype="float16"),
} | {name: lambda name=name: fp8.quantize(X, name) for name in ("tensor", "tile", "mxfp8")}


def compile_all(name):
    """The compiled kernels of each call."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: TARGETS[name],
        )
    )
    compiled = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **named: compiled.append(kernel.warmup(*arguments, grid=grid, **named))
    )
    cards.card_of = lambda _: CARDS[name]
    for module in (fp8._ops.casts, fp8._ops.scaling, fp8._ops.matmul):
        module.backend_for = lambda _: backend.TRITON
    for label, call in CALLS.items():
        call()
        yield label, compiled.copy()
        compiled.clear()


if __name__ == "__main__":
    language = "amdgcn" if sys.argv[1] == "gfx942" else "ptx"
    assembly = {
        label: "\n".join(f"{k.asm[language]}\nshared memory: {k.metadata.shared}" for k in kernels)
        for label, kernels in compile_all(sys.argv[1])
    }
    json.dump(assembly, sys.stdout)
