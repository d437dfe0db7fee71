"""Compiles the kernels behind some calls for a GPU that is not there, and prints their assembly.

It is a program because Triton cannot compile in a process that uses its interpreter.
"""

import json
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fp8kit as fp8
from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Delay
from fp8kit._backends.triton import backend, cards, launch, sides, training, vendor
from fp8kit._ops.scaled_array import parts_of
from fp8kit.torch import Recipe
from fp8kit.torch._training import operands

TARGETS = {f"sm_{n}": GPUTarget("cuda", n, 32) for n in (80, 89, 90, 100)}
CARDS = {name: cards.nvidia(divmod(target.arch, 10), (12, 8)) for name, target in TARGETS.items()}
TARGETS["gfx942"], CARDS["gfx942"] = GPUTarget("hip", "gfx942", 64), cards.amd("gfx942")
X = torch.empty(1024, 1024, dtype=torch.bfloat16)
TILE, BLOCK, MX = (fp8.quantize(X.zero_(), name) for name in ("tile", "block", "mxfp8"))
NVFP4 = fp8.quantize(X, "nvfp4")
SIDE = sides.side_of(parts_of(MX), transposed=False)
PRESETS = ("current", "delayed", "rowwise", "blockwise", "mxfp8")
NATIVE = {"accumulator": "native"}
CALLS = {
    "tile by block": lambda: fp8.matmul(TILE, BLOCK.T, **NATIVE, bias=X[0], dtype="bfloat16"),
    "transposed": lambda: fp8.matmul(BLOCK.T, TILE.T, **NATIVE),
    "mxfp8 product": lambda: fp8.matmul(MX, TILE.T, **NATIVE, dtype="float16"),
    "one token": lambda: fp8.matmul(X[:1], BLOCK.T, **NATIVE, bias=X[0], dtype="bfloat16"),
    "e5m2 weights": lambda: fp8.matmul(X[:1], X.to(torch.float8_e5m2).T, **NATIVE),
    "float32 tokens": lambda: fp8.matmul(X[:256].float(), MX.T, **NATIVE),
    "nvfp4 token": lambda: fp8.matmul(X[:1], NVFP4.T, **NATIVE, dtype="bfloat16"),
    "nvfp4 backward": lambda: fp8.matmul(X[:256], NVFP4, **NATIVE, dtype="bfloat16"),
    "tile backward": lambda: fp8.matmul(X, TILE, **NATIVE, dtype="bfloat16"),
    "long prompt": lambda: fp8.matmul(X, BLOCK.T, **NATIVE, dtype="bfloat16"),
    "around the vendor": lambda: around_the_vendor(),
    "scale layouts": lambda: (
        vendor._swizzled(SIDE),
        vendor._as_floats(SIDE, (1024, 32), (1, 1024)),
    ),
    "history": lambda: training.advance(torch.ones(2, 3, 1024), torch.ones(3, 2).unbind()),
    "stochastic both": lambda: both_ways(Recipe.of("rowwise", input_rounding="stochastic")),
    "columns": lambda: fp8.quantize(X, fp8.Scheme(block=(128, 1))),
    "e4m3fn": lambda: fp8.cast(X, "e4m3fn"),
    "e5m2": lambda: fp8.cast(X, "e5m2"),
    "stochastic": lambda: fp8.cast(X, "e4m3fn", rounding="stochastic", seed=1),
    "round": lambda: fp8.round(X.double(), "binary8p3ue", rounding="toward_positive"),
    "round without NaN": lambda: fp8.round(X, "e2m1fn"),
    "integers": lambda: fp8.encode(X.long(), "e8m0fnu", rounding="stochastic", offset=3),
    "widen": lambda: fp8.cast(X.to(torch.float8_e4m3fn), "bfloat16"),
    "given": lambda: fp8.quantize(X, fp8.Scheme(scale_format="float16"), scale=torch.ones(())),
    "batched": lambda: fp8.quantize(X.view(4, 256, 1024), fp8.Scheme(block=(3, 5, 24))),
    "dequantize": lambda: fp8.dequantize(fp8.quantize(X, "block"), dtype="float16"),
} | {
    name: lambda name=name: fp8.quantize(X, name)
    for name in ("tensor", "channel", "tile", "block", "mxfp8")
}
CALLS |= {f"both {name}": lambda name=name: both_ways(Recipe.of(name)) for name in PRESETS}
CALLS["both block"] = lambda: both_ways(Recipe.of("blockwise"), role="weight")
CALLS["both gradients"] = lambda: both_ways(Recipe.of("current"), role="gradient")
CALLS["first delayed"] = lambda: both_ways(Recipe.of("delayed"), is_filled=False)
CALLS["current columns"] = lambda: both_ways(Recipe.of("current"), wanted=[True])
CALLS["columns alone"] = lambda: both_ways(Recipe.of("blockwise"), wanted=[True])


# A label may start with this.
FROM_FLOAT32 = "from float32: "


def around_the_vendor():
    with mock.patch.object(torch, "mm", lambda a, b, out_dtype: torch.empty(len(a), b.shape[1])):
        channel = fp8.ScaledArray(TILE.data, torch.ones(1024, 1), "channel")
        for weights in (NVFP4.T, NVFP4, MX, channel.T, channel):
            fp8.matmul(X, weights, **NATIVE, bias=X[0])


def both_ways(recipe, role="input", wanted=(False, True), is_filled=True):
    quantizer = operands.quantizers(recipe._key)[role]
    rows, columns = (
        quantizer.allocate(X, not way, way)[way] if way in wanted else None for way in (False, True)
    )
    delay = Delay(torch.ones(1), is_filled, torch.ones(1)) if recipe.history else None
    quantizer.fill(adopt(X), torch.tensor(1), operands.Copies(rows, columns), delay)


def compile_all(name, labels):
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
    launch.Launcher._passes = lambda *_: True  # nothing can run here
    cards.card_of = lambda _: CARDS[name]
    for module in (fp8._ops.casts, fp8._ops.scaling, fp8._ops.matmul, operands):
        module.backend_for = lambda _: backend.TRITON
    for label in labels or CALLS:
        X.data = X.to(torch.float32 if label.startswith(FROM_FLOAT32) else torch.bfloat16)
        CALLS[label.removeprefix(FROM_FLOAT32)]()
        yield label, compiled.copy()
        compiled.clear()


def machine_code(kernel):
    """Its instructions, and the registers and stack that it uses."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def describe(kernel, target):
    if target == "gfx942":
        text = kernel.asm["amdgcn"]
    else:
        text = kernel.asm["ptx"]
        text += machine_code(kernel) if "cvt.rn.satfinite" in text else ""
    text += f"\nTriton {triton.__version__}"
    return f"{text}\nshared memory: {kernel.metadata.shared}\nwarps: {kernel.metadata.num_warps}"


def require_launchers_to_tell_kernels_apart():
    """Arguments that a `Launcher` takes to be of one kind are so for Triton too."""
    kernel, seen = training.training_kernels.advance, {}
    binder = kernel.device_caches[0][-1]
    arrays = [x[start:] for x in (torch.ones(9), torch.ones(9).int()) for start in (0, 1, 4)]
    for number in (
        0,
        1,
        2,
        16,
        17,
        48,
        2**31 - 16,
        2**31,
        2**31 + 1,
        2**40,
        -(2**31),
        -(2**31) - 1,
    ):
        for x in arrays:
            arguments = x, x, None, (x, number), number
            theirs = binder(*arguments, STEP=8)[1]
            assert seen.setdefault(launch._kind(arguments), theirs) == theirs


if __name__ == "__main__":
    target, *labels = sys.argv[1:]
    compiled = compile_all(target, labels)
    texts = {label: "\n".join(describe(k, target) for k in kernels) for label, kernels in compiled}
    if target == "sm_90":
        require_launchers_to_tell_kernels_apart()
    json.dump(texts, sys.stdout)
