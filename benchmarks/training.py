"""A training step on the CPU, beside float32 and torchao: `python benchmarks/training.py`.

Two GELU blocks of width -> 4 x width -> width, with as many tokens as the width, forward and
backward and eager. Contenders take turns, and each is given its median.
"""

import copy
import itertools
import statistics
import time
from dataclasses import replace

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8kit as fp8
import fp8kit.torch

RECIPES = ("current", "delayed", "rowwise", "blockwise", "mxfp8", "nvfp4")
TORCHAO = {"current": "tensorwise", "rowwise": "rowwise"}
ROUNDS_AND_STEPS = {256: (31, 5), 1024: (6, 1)}  # by width


def contenders(width: int) -> dict[str, nn.Module]:
    wide = 4 * width
    blocks = [(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width)) for _ in range(2)]
    plain = nn.Sequential(*(layer for block in blocks for layer in block))
    models = {"float32": plain}
    for recipe in RECIPES:
        models[recipe] = fp8kit.torch.convert(copy.deepcopy(plain), recipe)
    for name in TORCHAO.values():
        config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
        models[f"torchao {name}"] = convert_to_float8_training(copy.deepcopy(plain), config=config)
    return models


def measure(width: int) -> dict[str, float]:
    models, (rounds, steps) = contenders(width), ROUNDS_AND_STEPS[width]
    x, gradient = torch.randn(width, width, requires_grad=True), torch.randn(width, width)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            for _ in range(steps):
                model.zero_grad()
                model(x).backward(gradient)
            seconds[name].append((time.perf_counter() - start) / steps)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


if __name__ == "__main__":
    fp8.show_config()
    for threads, width in itertools.product((1, 2), ROUNDS_AND_STEPS):
        torch.set_num_threads(threads)
        seconds = measure(width)
        plain = seconds["float32"]
        print(f"\nWidth {width}, threads {threads}, float32 {plain * 1e3:.1f} ms\n")
        print("| Recipe | fp8kit | torchao |\n|---|---|---|")
        for recipe in RECIPES:
            peer = seconds.get(f"torchao {TORCHAO.get(recipe)}")
            theirs = f"{peer / plain:.2f}x" if peer else ""
            print(f"| `{recipe}` | {seconds[recipe] / plain:.2f}x | {theirs} |", flush=True)
