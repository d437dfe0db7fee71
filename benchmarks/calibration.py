"""What calibration gains on SmolLM2, weights only, beside llm-compressor in the same run.

python benchmarks/calibration.py PYTHON A.txt B.txt   # PYTHON has llm-compressor
python benchmarks/calibration.py PYTHON A.txt B.txt --gptq TEXT --schemes nvfp4

Each result's KL is measured on the start of A and of B. With --gptq, both tools calibrate on TEXT.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import fp8kit.torch

from checkpoint import FP8KIT, MODEL_FREE, fetch_model, measure

PEER_SCHEMES = {"nvfp4": "NVFP4A16", "channel": "FP8_DYNAMIC", "mxfp4": "MXFP4A16"}
TOKENS, WINDOW = 2048, 512

# Sixteen windows that are spread over the text, as fp8kit takes them.
GPTQ = """
import sys
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
source, out, scheme, text = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(source)
ids = tokenizer(open(text).read()).input_ids
rows = [ids[n * len(ids) // 16 :][:512] for n in range(16)]
data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * 512] * 16})
recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=16)
model.save_pretrained(out)
"""


@torch.no_grad()
def log_probabilities(folder, texts):
    model = fp8kit.torch.load(folder)
    return [model(ids).logits.log_softmax(-1) for ids in texts]


def main(arguments, scratch):
    source = fetch_model(scratch / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = [
        tokenizer(path.read_text()[: 20 * TOKENS]).input_ids[:TOKENS] for path in arguments.texts
    ]
    texts = [torch.tensor(ids).view(-1, WINDOW) for ids in texts]
    expected = log_probabilities(source, texts)
    for scheme in arguments.schemes:
        theirs, out = PEER_SCHEMES[scheme], scratch / scheme
        ours = [*FP8KIT, "quantize", source, out / "fp8kit", "--scheme", scheme, "--weights-only"]
        commands = {
            "plain": [arguments.python, "-c", MODEL_FREE, source, out / "plain", theirs],
            "fp8kit": [*ours, *(["--text", arguments.gptq] if arguments.gptq else ["--calibrate"])],
        }
        if arguments.gptq:
            commands["GPTQ"] = [
                arguments.python,
                "-c",
                GPTQ,
                source,
                out / "GPTQ",
                theirs,
                arguments.gptq,
            ]
        plain = None
        for name, command in commands.items():
            seconds, peak, cpu = measure(*command)
            pairs = zip(expected, log_probabilities(out / name, texts), strict=True)
            found = [float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs]
            plain = plain or found
            kl = ", ".join(
                f"{x:.4f} ({x / y:.2f} of plain)" for x, y in zip(found, plain, strict=True)
            )
            cost = f"{seconds:.0f} s, {cpu:.0f} CPU s, {peak:.0f} MB"
            print(f"{scheme} {name}: KL {kl}; {cost}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has llm-compressor")
    parser.add_argument("texts", type=Path, nargs="+", help=f"files of {TOKENS} tokens or more")
    parser.add_argument("--schemes", nargs="+", choices=PEER_SCHEMES, default=list(PEER_SCHEMES))
    parser.add_argument("--gptq", metavar="TEXT")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
