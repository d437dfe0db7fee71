"""Decoding one token at a time, beside transformers and llama.cpp: `python benchmarks/decoding.py`.

Each model continues a prompt from its cache. Contenders take turns, and each is given its median.
`ggml.py` says how to set llama.cpp up.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import torch
import transformers

import fp8kit as fp8
import fp8kit.checkpoint
import fp8kit.torch

import ggml
from products import describe_machine

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=4,
)
DTYPES = ("float32", "bfloat16")
PROMPT, ROUNDS, TOKENS = list(range(3, 19)), 9, 6

Decoder = Callable[[int], object]


def eager(model: torch.nn.Module) -> Decoder:
    cache = model(torch.tensor([PROMPT])).cache
    return lambda token: model(torch.tensor([[token]]), cache=cache)


def compiled(model: torch.nn.Module) -> Decoder:
    cache = transformers.StaticCache(model.config, max_cache_len=len(PROMPT) + ROUNDS * TOKENS)
    model(torch.tensor([PROMPT]), cache=cache)
    step = torch.compile(model.forward, fullgraph=True, dynamic=False)
    return lambda token: step(torch.tensor([[token]]), cache=cache)


def measure(decoders: dict[str, Decoder]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in decoders}
    for _, (name, decode) in itertools.product(range(ROUNDS), decoders.items()):
        for token in PROMPT[:TOKENS]:
            start = time.perf_counter()
            decode(token)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[TOKENS:]) for name, times in seconds.items()}


@torch.no_grad()
def compare(title: str, original: str, folder: Path, options: argparse.Namespace) -> None:
    folder.mkdir()
    for scheme in "channel", "nvfp4":
        fp8kit.checkpoint.quantize(original, folder / scheme, scheme=scheme)
    types = [] if ggml.missing(converter=True) else ggml.FILE_TYPES
    files = {type: ggml.convert(original, folder / f"{type}.gguf", type) for type in types}
    plain, load = transformers.AutoModelForCausalLM.from_pretrained, fp8kit.torch.load
    for threads in options.threads:
        fp8.set_num_threads(threads)
        torch.set_num_threads(threads)
        decoders = {f"llama.cpp, {t}": ggml.decoder(f, PROMPT, threads) for t, f in files.items()}
        for dtype in DTYPES:
            decoders[f"transformers, {dtype}"] = eager(plain(original, dtype=dtype))
            decoders[f"fp8kit, channel, {dtype}"] = eager(load(folder / "channel", dtype=dtype))
        decoders["fp8kit, nvfp4, float32"] = eager(load(folder / "nvfp4"))
        if options.compile:
            decoders["fp8kit, channel, float32, compiled"] = compiled(load(folder / "channel"))
        seconds = measure(decoders)
        peer = "llama.cpp, Q8_0" if files else "transformers, float32"
        print(f"\n| {title}, threads: {threads} | ms a token | Beside {peer} |\n|---|---|---|")
        for name, median in seconds.items():
            print(f"| {name} | {median * 1e3:.1f} | {seconds[peer] / median:.2f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    options = parser.parse_args()
    describe_machine()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    small = huggingface_hub.snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        compare("SmolLM2-135M", small, Path(folder, "small"), options)
        wide = f"{folder}/wide"
        model = transformers.AutoModelForCausalLM.from_config(RANDOM, dtype="bfloat16")
        model.save_pretrained(wide)
        del model
        transformers.AutoTokenizer.from_pretrained(small).save_pretrained(wide)
        compare("Hidden size 2048", wide, Path(folder, "random"), options)
