"""Fine-tune SmolLM2 with LoRA through transformers' Trainer, on a bfloat16 base and on an FP8 one.

    python examples/lora.py my.txt

It needs the extra `models`, and peft. Each base runs in a process of its own, so that their peak
memory can be compared.
"""

import argparse
import multiprocessing
import resource
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import fp8kit.checkpoint
import fp8kit.torch

WINDOW, HELD_OUT = 128, 8


def fine_tune(base: str, folder: str, options: argparse.Namespace) -> None:
    transformers.set_seed(0)
    if base == "fp8":
        model = fp8kit.torch.load(f"{folder}/fp8", dtype="bfloat16")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/fp8")
    ids = tokenizer(options.text.read_text("utf-8-sig"), verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, WINDOW, WINDOW)
    windows = [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]
    settings = transformers.TrainingArguments(
        f"{folder}/{base}-run",
        max_steps=options.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        label_names=["labels"],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, settings, train_dataset=windows[HELD_OUT:], eval_dataset=windows[:HELD_OUT]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    after = trainer.evaluate()["eval_loss"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{base}: held-out loss {before:.3f} -> {after:.3f}, {seconds:.0f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file of a few thousand words or more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fp8kit.checkpoint.quantize(options.model, f"{folder}/fp8")
        for base in ("fp8", "bfloat16"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(fine_tune, (base, folder, options))
