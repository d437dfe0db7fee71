"""A training step on the CPU, beside float32 and torchao: `python benchmarks/training.py`.

Two 256 -> 1024 -> 256 GELU blocks and 256 tokens, forward and backward, eager, with default
threads. Contenders take turns, and each is given its median.
"""

import copy
import statistics
import time
from dataclasses import replace

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8kit as fp8
import fp8kit.torch

RECIPES = ("current", "delayed", "rowwise", "blockwise", "mxfp8")
TORCHAO = {"current": "tensorwise", "rowwise": "rowwise"}
TARGET, ROUNDS, STEPS = 1.4, 31, 5


def contenders() -> dict[str, nn.Module]:
    blocks = [(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(2)]
    plain = nn.Sequential(*(layer for block in blocks for layer in block))
    models = {"float32": plain}
    for recipe in RECIPES:
        models[recipe] = fp8kit.torch.convert(copy.deepcopy(plain), recipe)
    for name in TORCHAO.values():
        config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
        models[f"torchao {name}"] = convert_to_float8_training(copy.deepcopy(plain), config=config)
    return models


def measure(models: dict[str, nn.Module]) -> dict[str, float]:
    x, gradient = torch.randn(256, 256, requires_grad=True), torch.randn(256, 256)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            for _ in range(STEPS):
                model.zero_grad()
                model(x).backward(gradient)
            seconds[name].append((time.perf_counter() - start) / STEPS)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


if __name__ == "__main__":
    fp8.show_config()
    seconds = measure(contenders())
    plain = seconds["float32"]
    print(f"\nfloat32: {plain * 1e3:.1f} ms\n\n| Recipe | fp8kit | torchao |\n|---|---|---|")
    for recipe in RECIPES:
        ratio, peer = seconds[recipe] / plain, seconds.get(f"torchao {TORCHAO.get(recipe)}")
        verdict = "target" if ratio <= TARGET else "**short of**"
        theirs = f"{peer / plain:.2f}x" if peer else ""
        print(f"| `{recipe}` | {ratio:.2f}x ({verdict} {TARGET}) | {theirs} |")
