"""Decoding one token at a time, beside transformers: `python benchmarks/decoding.py`.

Each model is quantized by channel, and continues a prompt from its cache with default threads.
Contenders take turns, and each is given its median.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

import fp8kit as fp8
import fp8kit.checkpoint
import fp8kit.torch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = transformers.LlamaConfig(
    vocab_size=4096,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=4,
)
DTYPES = ("float32", "bfloat16")
PROMPT, ROUNDS, TOKENS = 16, 9, 6


@torch.inference_mode()
def measure(models: dict[str, torch.nn.Module]) -> dict[str, float]:
    prompt = torch.arange(3, 3 + PROMPT)[None]
    caches = {name: model(prompt).cache for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            for token in prompt.T[:TOKENS]:
                start = time.perf_counter()
                model(token[None], cache=caches[name])
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[TOKENS:]) for name, times in seconds.items()}


def linear_bytes(model: torch.nn.Module) -> int:
    return sum(t.nbytes for name, t in model.state_dict().items() if "_proj." in name)


def compare(title: str, original: str, quantized: Path) -> None:
    fp8kit.checkpoint.quantize(original, quantized, scheme="channel")
    plain = transformers.AutoModelForCausalLM.from_pretrained
    models = {f"transformers, {dtype}": plain(original, dtype=dtype) for dtype in DTYPES}
    peers = list(models)
    models |= {f"fp8kit, {dtype}": fp8kit.torch.load(quantized, dtype=dtype) for dtype in DTYPES}
    seconds = measure(models)
    best = min(seconds[name] for name in peers)
    print(f"\n| {title} | ms a token | Linear weights, MB | Beside the faster peer |")
    print("|---|---|---|---|")
    for name, model in models.items():
        ratio = "" if name in peers else f"{best / seconds[name]:.2f}x"
        cells = f"{seconds[name] * 1e3:.1f}", f"{linear_bytes(model) / 1e6:.0f}"
        print(f"| {name} | {' | '.join(cells)} | {ratio} |")


if __name__ == "__main__":
    fp8.show_config()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        wide = f"{folder}/wide"
        transformers.AutoModelForCausalLM.from_config(RANDOM, dtype="bfloat16").save_pretrained(
            wide
        )
        compare("Hidden size 2048", wide, Path(folder, "random"))
        compare("SmolLM2-135M", SMALL, Path(folder, "small"))
