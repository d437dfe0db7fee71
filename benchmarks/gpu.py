"""Training, serving, LoRA, casts and scaling on a GPU, beside peers: `python benchmarks/gpu.py`.

Bandwidth counts each input and each result once. Every call allocates its result, and is timed from
Python, between two waits for the device. The contenders of a row take turns, and each is given its
median. `--rehearse` runs the same calls at toy sizes in Triton's interpreter, and measures nothing.
"""

import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable

REHEARSING = "--rehearse" in sys.argv
if REHEARSING:
    os.environ |= {"TRITON_INTERPRET": "1", "FP8KIT_BACKEND": "triton", "TORCHDYNAMO_DISABLE": "1"}

import torch  # noqa: E402

import fp8kit as fp8  # noqa: E402
from fp8kit.torch._model.linear import FrozenLinear  # noqa: E402
from fp8kit.torch._training.quantizing import quantize_operand  # noqa: E402

Call = Callable[[], object]

SHRINK = 128 if REHEARSING else 1
SIDE = 16384 // SHRINK
WIDE = {"device": "cpu" if REHEARSING else "cuda", "dtype": torch.bfloat16}
E4M3 = torch.float8_e4m3fn
RECIPES = ("delayed", "current", "blockwise", "rowwise", "mxfp8")


@torch.compile
def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


@torch.compile(dynamic=False)
def scaled(x: torch.Tensor, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.view(SIDE // rows, rows, SIDE // columns, columns).float()
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(E4M3), scale


def milliseconds(*calls: Call, repeats: int = 20, host_only: bool = False) -> list[float]:
    wait = (lambda: None) if REHEARSING else torch.cuda.synchronize
    turns, repeats = (1, 1) if REHEARSING else (10, repeats)
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, record in zip(calls, times, strict=True):
            if not REHEARSING:
                call()
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if not host_only:
                wait()
            record.append((time.perf_counter() - start) * 1e3 / repeats)
    return [statistics.median(record) for record in times]


def heading(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}")


def training_step(tokens: int, width: int, recipe: str | None) -> Call:
    x = torch.randn(tokens, width, **WIDE, requires_grad=True)
    layer, gradient = torch.nn.Linear(width, width, bias=False, **WIDE), torch.randn_like(x)
    if recipe:
        fp8.torch.convert(layer, recipe)
    return lambda: torch.autograd.grad(layer(x), (x, layer.weight), gradient)


def training() -> None:
    for tokens, width in (16384 // SHRINK, 8192 // SHRINK), (4096 // SHRINK, 4096 // SHRINK):
        heading(
            f"`Linear`, forward and backward, {tokens} x {width} x {width}", "ms", "Of bf16's speed"
        )
        for recipe in RECIPES:
            steps = (training_step(tokens, width, each) for each in (recipe, None))
            ours, bf16 = milliseconds(*steps, repeats=10)
            print(f"| `{recipe}` | {ours:.2f} | {bf16 / ours:.2f} |")
    heading("The host's time for a step", "ms", "Times `nn.Linear`'s")
    for recipe in RECIPES:
        steps = (training_step(512 // SHRINK, 512 // SHRINK, each) for each in (recipe, None))
        ours, bf16 = milliseconds(*steps, host_only=True)
        print(f"| `{recipe}` | {ours:.3f} | {ours / bf16:.1f} |")


def graphed(call: Call) -> Call:
    call()
    if REHEARSING:
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


@torch.no_grad()
def serving() -> None:
    """Four layers take turns, so that none stays in the L2 cache."""
    weights = torch.randn(4, width := 8192 // SHRINK, width, **WIDE)
    heading(f"Tokens x {width}² weights", "µs", "Of bf16's speed, in a graph", "The same, eager")
    one_token = [(scheme, 1) for scheme in ("channel", "block", "nvfp4", "mxfp4")]
    for scheme, tokens in *one_token, ("channel", 16), ("channel", 512 // SHRINK):
        layers = [FrozenLinear(fp8.quantize(w, scheme), None, None, w.dtype) for w in weights]
        x = torch.randn(tokens, width, **WIDE)
        calls = (
            lambda x=x, layers=layers: [layer(x) for layer in layers],
            lambda x=x: [x @ w.T for w in weights],
        )
        ours, bf16, eager, eager_bf16 = milliseconds(*map(graphed, calls), *calls)
        ratios = f"{bf16 / ours:.2f} | {eager_bf16 / eager:.2f}"
        print(f"| {tokens}, `{scheme}` | {ours * 1e3 / len(weights):.1f} | {ratios} |")


def adapted_step(base: torch.nn.Linear, tokens: int) -> Call:
    """As in LoRA, the gradients are those of the input and of two thin matrices."""
    x = torch.randn(tokens, width := base.in_features, **WIDE, requires_grad=True)
    down, up = (
        torch.randn(shape, **WIDE, requires_grad=True) for shape in ((width, 16), (16, width))
    )
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(base(x) + x @ down @ up, (x, down, up), gradient)


def fine_tuning() -> None:
    tokens, width = 4096 // SHRINK, 8192 // SHRINK
    wide = torch.nn.Linear(width, width, bias=False, **WIDE).requires_grad_(False)
    heading(f"LoRA, forward and backward, {tokens} x {width} x {width}", "ms", "Of bf16's speed")
    for scheme in "channel", "block", "mxfp8", "nvfp4", "mxfp4":
        frozen = FrozenLinear(fp8.quantize(wide.weight, scheme), None, None, wide.weight.dtype)
        ours, bf16 = milliseconds(*(adapted_step(x, tokens) for x in (frozen, wide)), repeats=3)
        print(f"| `{scheme}` | {ours:.2f} | {bf16 / ours:.2f} |")


def conversions() -> None:
    x = torch.randn(SIDE, SIDE, **WIDE)
    q, tiled = fp8.cast(x, "e4m3fn"), fp8.quantize(x, "tile")
    stochastic = {"rounding": "stochastic", "seed": 0}

    def both_ways(recipe: str) -> Call:
        key = fp8.torch.Recipe.of(recipe)._key
        return lambda: quantize_operand(x, key, "input", True, True, None, None, None, True, "")

    # The bytes that an element takes in and out, our call, and torch.compile's.
    rows: dict[str, tuple[int, Call, Call | None]] = {
        "Cast to e4m3fn": (3, lambda: fp8.cast(x, "e4m3fn"), lambda: cast(x, E4M3)),
        "Cast to e5m2": (3, lambda: fp8.cast(x, "e5m2"), lambda: cast(x, torch.float8_e5m2)),
        "Cast from e4m3fn": (3, lambda: fp8.cast(q, x.dtype), lambda: cast(q, x.dtype)),
        "Stochastic cast": (3, lambda: fp8.cast(x, "e4m3fn", **stochastic), None),
        "Cast to e4m3fnuz, in integers": (3, lambda: fp8.cast(x, "e4m3fnuz"), None),
        "`tile` quantize": (3, lambda: fp8.quantize(x, "tile"), lambda: scaled(x, 1, 128)),
        "`block` quantize": (3, lambda: fp8.quantize(x, "block"), lambda: scaled(x, 128, 128)),
        "`channel` quantize": (3, lambda: fp8.quantize(x), lambda: scaled(x, 1, SIDE)),
        "`tensor` quantize": (3, lambda: fp8.quantize(x, "tensor"), lambda: scaled(x, SIDE, SIDE)),
        "`mxfp8` quantize": (3, lambda: fp8.quantize(x, "mxfp8"), None),
        "`tile` dequantize": (3, lambda: fp8.dequantize(tiled, dtype=x.dtype), None),
        **{f"Both ways, for `{name}`": (4, both_ways(name), None) for name in RECIPES[1:]},
    }
    heading("Work", "ms", "TB/s", "Of a copy's bandwidth", "Of torch.compile's speed")
    for work, (size, ours, theirs) in rows.items():
        copy, mine, *peer = milliseconds(*filter(None, (x.clone, ours, theirs)))
        rate, limit = size * x.numel() / mine / 1e9, 2 * x.nbytes / copy / 1e9
        beside = f"{peer[0] / mine:.2f}" if peer else ""
        print(f"| {work} | {mine:.3f} | {rate:.2f} | {rate / limit:.2f} | {beside} |")
    print(f"A device copy: {limit:.2f} TB/s")


if __name__ == "__main__":
    fp8.show_config()
    warnings.filterwarnings("error", "Triton .* miscompiles")  # or its stand-in would be timed
    print("A rehearsal: the figures mean nothing" if REHEARSING else torch.cuda.get_device_name())
    status = 0
    for part in training, serving, fine_tuning, conversions:
        try:
            part()
        except Exception:  # a failed table must not cost the others
            traceback.print_exc()
            status = 1
    sys.exit(status)
