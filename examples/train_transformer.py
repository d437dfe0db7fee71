"""Train a small transformer on the bytes of a text file, in float32 and with each FP8 recipe.

For each seed, every run starts from the same weights and sees the same batches. The last tenth of
the file is held out. `unscaled` is a control: FP8 operands with no scales. `--nvfp4` runs NVIDIA's
4-bit recipe instead, whole and without each of its three parts.
"""

import argparse
import importlib.util
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fp8kit as fp8
import fp8kit.torch

RECIPES = ("current", "delayed", "rowwise", "blockwise", "mxfp8", "unscaled")
NVFP4 = {
    "nvfp4": fp8.Recipe.of("nvfp4"),
    "no-hadamard": fp8.Recipe.of("nvfp4", hadamard=0),
    "nearest": fp8.Recipe.of("nvfp4", gradient_rounding="nearest_even"),
    "1x16": fp8.Recipe.of("nvfp4", weight="nvfp4"),
}
WIDTH, HEADS, BLOCKS, CONTEXT, BATCH = 128, 4, 2, 64, 16
LEARNING_RATE, EVALUATIONS = 3e-3, 8
MIN_BYTES = 10 * (CONTEXT + 1)  # for one held-out window


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.position = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.position))


def build(recipe: str, seed: int) -> Transformer:
    torch.manual_seed(seed)
    model = Transformer()
    if recipe == "unscaled":
        for layer in model.blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.__class__ = UnscaledLinear
    elif recipe != "float32":
        fp8kit.torch.convert(model, NVFP4.get(recipe, recipe), skip="head")  # all that it takes
    return model


class UnscaledLinear(nn.Linear):
    """The control: the input, the weight and the gradient are rounded to e4m3fn as they are."""

    def forward(self, x: Tensor) -> Tensor:
        return RoundGradient.apply(functional.linear(e4m3(x), e4m3(self.weight))) + self.bias


class RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return e4m3(gradient)


def e4m3(x: Tensor) -> Tensor:
    return fp8.round(x, "e4m3fn", overflow="saturate")  # its own gradient is 1


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    """The mean loss, in nats, of predicting each byte from those before it."""
    windows = windows.long()
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, text: Tensor) -> float:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    total = sum(loss_of(model, batch).item() * len(batch) for batch in windows.split(BATCH))
    return total / len(windows)


def train(model: nn.Module, text: Tensor, steps: int, seed: int) -> dict[int, float]:
    """The held-out loss, by step."""
    split = len(text) - len(text) // 10
    windows, held_out = text[:split].unfold(0, CONTEXT + 1, 1), text[split:]
    batches = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    curve = {}
    for step in range(1, steps + 1):
        warm_up, decay = min(1, 20 * step / steps), 1 - (step - 1) / steps
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warm_up * decay
        optimizer.zero_grad()
        loss_of(model, windows[torch.randint(len(windows), (BATCH,), generator=batches)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step == steps or step % math.ceil(steps / EVALUATIONS) == 0:
            curve[step] = evaluate(model.eval(), held_out)
            model.train()
    return curve


def print_table(losses: dict[str, Tensor]) -> None:
    """Each tensor has a row for each seed, and a column for each evaluation."""
    print("| Recipe      | Held-out loss | From float32 | Spread of seeds | From float32, by seed")
    print("|-------------|--------------:|-------------:|----------------:|---")
    plain = losses["float32"][:, -1]
    for recipe, curves in losses.items():
        final = curves[:, -1]
        mean, spread = final.mean(), final.max() - final.min()
        by_seed = " ".join(f"{each:+.2%}" for each in final / plain - 1)
        print(
            f"| {recipe:11} | {mean:13.4f} | {mean / plain.mean() - 1:+12.2%} "
            f"| {spread / mean:15.2%} | {by_seed}"
        )


def draw(steps: list[int], losses: dict[str, Tensor], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    plain = losses["float32"].mean(0)
    for recipe, curves in losses.items():
        (line,) = left.plot(steps, curves.mean(0), label=recipe)
        percent = 100 * (curves / plain - 1)
        if recipe != "unscaled":
            right.plot(steps, percent.mean(0), color=line.get_color())
        if recipe == "float32":
            band = percent.amin(0), percent.amax(0)
            right.fill_between(steps, *band, alpha=0.15, label="range of float32's seeds")
    left.set(xlabel="step", ylabel="nats per byte", title="Held-out loss, mean of seeds")
    right.set(xlabel="step", ylabel="percent", title="The recipes' difference from float32")
    left.legend(ncols=2)
    right.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a file in any encoding, best 500 kB or more")
    parser.add_argument("--steps", type=int, default=1000, help="for each run")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    which, known = parser.add_mutually_exclusive_group(), [*RECIPES, *NVFP4]
    which.add_argument(
        "--recipes", nargs="+", choices=known, default=RECIPES, help="to run beside float32"
    )
    which.add_argument("--nvfp4", action="store_true", help=f"run {', '.join(NVFP4)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the curves (matplotlib)")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: install it")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent}")
    try:
        data = options.text.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(data) < MIN_BYTES:
        parser.error(f"{options.text} is too short: {len(data)} bytes, of at least {MIN_BYTES}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    losses = {}
    for recipe in dict.fromkeys(("float32", *(NVFP4 if options.nvfp4 else options.recipes))):
        curves = []
        for seed in range(options.seeds):
            curve = train(build(recipe, seed), text, options.steps, seed)
            print(f"{recipe}, seed {seed}: {curve[options.steps]:.4f}", file=sys.stderr)
            curves.append(list(curve.values()))
        losses[recipe] = torch.tensor(curves)
    print_table(losses)
    if options.chart:
        draw(list(curve), losses, options.chart)


if __name__ == "__main__":
    main()
