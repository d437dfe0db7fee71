"""The peak memory of `evaluate` and of default calibration, on random models of several depths.

python benchmarks/memory.py                                             # Llama 3 at a quarter width
python benchmarks/memory.py --width 4096 --vocabulary 128256 --depths 1 # one block of Llama 3 8B
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from checkpoint import FP8KIT, measure


def write_model(folder, width, vocabulary, depth):
    """Returns its number of parameters."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=depth,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 512,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def main(arguments):
    sizes, peaks = [], {name: [] for name in arguments.commands}
    for depth in arguments.depths:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, "out")
            sizes.append(write_model(source, arguments.width, arguments.vocabulary, depth) / 1e6)
            commands = {
                "evaluate": ["evaluate", source],
                "calibrate": ["quantize", source, out, "--calibrate"],
            }
            for name in peaks:
                _, peak, cpu = measure(*FP8KIT, *commands[name])
                peaks[name].append(peak)
                line = f"{name}, {depth} blocks, {sizes[-1]:.0f}M: {peak:.0f} MB, {cpu:.0f} CPU s"
                print(line, flush=True)
    for name, found in peaks.items() if len(sizes) > 1 else ():
        print(f"{name}: {np.polyfit(sizes, found, 1)[0]:.2f} bytes for each further parameter")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 512")
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 6, 12])
    both = ["evaluate", "calibrate"]
    parser.add_argument("--commands", nargs="+", choices=both, default=both)
    main(parser.parse_args())
