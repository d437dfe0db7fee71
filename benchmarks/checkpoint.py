"""Checkpoint speed, memory and error, each beside its peer in the same run.

python benchmarks/checkpoint.py model PYTHON   # PYTHON has llm-compressor
python benchmarks/checkpoint.py shard 2 20     # one shard of each size, in GB
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fp8kit
import fp8kit.checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_SCHEMES = {"channel": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}
FP8KIT = [sys.executable, "-m", "fp8kit"]

ONESHOT = """
import sys
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
recipe = QuantizationModifier(targets="Linear", scheme=sys.argv[3], ignore=["lm_head"])
oneshot(model=model, recipe=recipe)
model.save_pretrained(sys.argv[2])
AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""
MODEL_FREE = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], sys.argv[2], sys.argv[3], ignore=["lm_head", "re:.*embed_.*"])
"""
# A child's peak memory starts at its parent's, so commands are started from a small process.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_maxrss * 1024, used.ru_utime + used.ru_stime)
"""


def measure(*command):
    """The seconds, peak resident megabytes and CPU seconds of a whole process."""
    os.sync()
    line = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak, cpu = map(float, done.stdout.split())
    return seconds, peak / 1e6, cpu


def race(commands, out, repeats, after=lambda name: None):
    """Each command's median times and highest peak. They take turns, so that drift hits all."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(measure(*command))
            after(name)
            shutil.rmtree(out)
    return {
        name: (statistics.median(seconds), max(peaks), statistics.median(cpu))
        for name, found in runs.items()
        for seconds, peaks, cpu in [zip(*found, strict=True)]
    }


def weight_errors(source, out):
    """The relative RMS error of all quantized weights together, and of the worst."""
    before, squares = fp8kit.checkpoint.open(source), []
    for name, stored in fp8kit.checkpoint.open(out).items():
        if isinstance(stored, fp8kit.ScaledArray):
            weight = before[name].astype(float)
            squares.append((((fp8kit.dequantize(stored) - weight) ** 2).sum(), (weight**2).sum()))
    errors, norms = zip(*squares, strict=True)
    return (sum(errors) / sum(norms)) ** 0.5, max(e / n for e, n in squares) ** 0.5


def fetch_model(folder):
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(hf_hub_download(MODEL, name))
    return folder


def model(arguments, scratch):
    source, out = fetch_model(scratch / "source"), scratch / "out"
    theirs = PEER_SCHEMES[arguments.scheme]
    commands = {
        "fp8kit": [*FP8KIT, "quantize", source, out, "--scheme", arguments.scheme],
        "llm-compressor oneshot": [arguments.python, "-c", ONESHOT, source, out, theirs],
        "llm-compressor model_free_ptq": [arguments.python, "-c", MODEL_FREE, source, out, theirs],
    }
    errors = {}

    def note_errors(name):
        errors[name] = errors.get(name) or weight_errors(source, out)

    results = race(commands, out, arguments.repeats, note_errors)
    print(f"{'':30} seconds  x fp8kit  peak MB  error: all  worst layer")
    for name, (seconds, peak, _) in results.items():
        ratio, (overall, worst) = seconds / results["fp8kit"][0], errors[name]
        print(f"{name:30} {seconds:7.2f} {ratio:9.1f} {peak:8.0f} {overall:11.4%} {worst:12.4%}")


def write_shard(folder, gigabytes):
    """Eight bfloat16 matrices, so that tensors grow with the shard. Returns the file."""
    import numpy as np

    band = np.random.default_rng(0).normal(0, 0.02, (1024, 8192)).astype(np.float32)
    band = (band.view(np.uint32) >> 16).astype(np.uint16)
    bands = max(1, round(gigabytes * 1e9 / 8 / band.nbytes))
    size = bands * band.nbytes
    header = {
        f"model.layers.{n}.mlp.fc1.weight": {
            "dtype": "BF16",
            "shape": [1024 * bands, 8192],
            "data_offsets": [n * size, (n + 1) * size],
        }
        for n in range(8)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama", "dtype": "bfloat16"}')
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(8 * bands):
            file.write(band)
    return folder / "model.safetensors"


def shard(arguments, scratch):
    source, fp8, out = scratch / "source", scratch / "fp8", scratch / "out"

    def copy(folder):
        return ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', folder, out]

    def report(title, commands):
        results = race(commands, out, arguments.repeats)
        print(f"{title:34} seconds  x copy  peak MB  CPU s")
        for name, (seconds, peak, cpu) in results.items():
            ratio = seconds / results["copy and sync"][0]
            print(f"  {name:32} {seconds:7.2f} {ratio:7.2f} {peak:8.0f} {cpu:6.2f}", flush=True)

    for gigabytes in arguments.gigabytes:
        size = write_shard(source, gigabytes).stat().st_size
        commands = {"copy and sync": copy(source)}
        for scheme in arguments.schemes:
            commands[f"quantize {scheme}"] = [*FP8KIT, "quantize", source, out, "--scheme", scheme]
        report(f"bfloat16 source, {size / 1e9:.1f} GB", commands)
        if not arguments.quantize_only:
            measure(*FP8KIT, "quantize", source, fp8, "--scheme", "block")
            commands = {
                "copy and sync": copy(fp8),
                "convert": [*FP8KIT, "convert", fp8, out, "--dialect", "fp8"],
                "dequantize": [*FP8KIT, "dequantize", fp8, out],
            }
            report(f"FP8 source, {size / 2e9:.1f} GB", commands)
            shutil.rmtree(fp8)
        shutil.rmtree(source)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    jobs = parser.add_subparsers(required=True)
    one = jobs.add_parser("model", help=f"{MODEL}, beside llm-compressor")
    one.add_argument("--scheme", choices=PEER_SCHEMES, default="channel")
    one.add_argument("python", help="an interpreter that has llm-compressor")
    one.set_defaults(job=model)
    big = jobs.add_parser("shard", help="one large shard, beside copying and syncing it")
    big.add_argument("gigabytes", type=float, nargs="+")
    big.add_argument("--schemes", nargs="+", default=["channel", "tensor", "block", "mxfp8"])
    big.add_argument("--quantize-only", action="store_true")
    big.set_defaults(job=shard)
    arguments = parser.parse_args()
    # An editable install may lack the bytecode that pip gives every other package.
    compileall.compile_dir(Path(fp8kit.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        arguments.job(arguments, Path(scratch))


if __name__ == "__main__":
    main()
