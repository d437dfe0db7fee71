"""The peers' jobs in calibration.py, which runs this file with the interpreter that has them.

Each job imports its own tool, so that it is not timed for the others.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = ["lm_head", "re:.*embed_tokens"]


def higgs_config(arguments):
    """HIGGS's mix of NVFP4 and per-channel FP8 weights."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.entrypoints.higgs import get_higgs_config

    fp8 = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    fp8.input_activations = None
    # Its budget counts 4 and 8 bits. With their scales, the weights take 4.5 and about 8.03.
    budget = 4 + 4 * (arguments.bits - 4.5) / (8.03 - 4.5)
    return get_higgs_config(
        arguments.source, ["NVFP4A16", fp8], ignore=IGNORED, target_avg_bitwidth=budget
    )


def higgs(arguments):
    from llmcompressor import model_free_ptq

    model_free_ptq(arguments.source, arguments.out, config=higgs_config(arguments))


def gptq(arguments):
    """GPTQ with its default activation order, on NVFP4 or on HIGGS's mix.

    AWQ does not come first, because in llm-compressor 0.15 it fails without an accelerator.
    """
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    groups = {"group_0": preset_name_to_scheme("NVFP4A16", ["Linear"])}
    groups = higgs_config(arguments).config_groups if arguments.bits else groups
    for group in groups.values():
        if arguments.observer and group.weights.num_bits == 4:
            group.weights.observer = arguments.observer
    windows = json.loads(arguments.file.read_text())
    masks = [[1] * len(window) for window in windows]
    model = AutoModelForCausalLM.from_pretrained(arguments.source, dtype="auto")
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(arguments.source),
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": masks}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(arguments.out)


def auto_round(arguments):
    """Its defaults are 200 steps, with batches of 8 from 128 windows of 2,048 tokens."""
    from auto_round import AutoRound

    windows = torch.tensor(json.loads(arguments.file.read_text()))
    tuner = AutoRound(
        arguments.source,
        scheme={"bits": 4, "group_size": 16, "data_type": "nv_fp", "act_bits": 16},
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        iters=arguments.iters,
        batch_size=arguments.batch,
        device_map="cpu",
        lr=arguments.lr,
        not_use_best_mse=True,  # small batches' losses cannot be compared with each other
        enable_alg_ext=arguments.v2,
        enable_torch_compile=False,
    )
    tuner.quantize()
    tuner.save_quantized(arguments.out, format="llm_compressor")


def from_gguf(arguments):
    """The file's weights as a float32 model. transformers undoes the permutation of q and k."""
    import gguf

    file = arguments.file
    read = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype="float32")
    model = AutoModelForCausalLM.from_pretrained(arguments.source, dtype="float32")
    model.load_state_dict(read.state_dict())
    model.save_pretrained(arguments.out)
    tensors = gguf.GGUFReader(file).tensors
    size = sum(x.n_bytes for x in tensors if x.name.startswith("blk.") and len(x.shape) == 2)
    Path(arguments.out, "gguf_bytes.txt").write_text(str(size))


JOBS = {"gptq": gptq, "higgs": higgs, "auto-round": auto_round, "from-gguf": from_gguf}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("file", type=Path, help="windows of token ids as JSON, or the GGUF file")
    parser.add_argument("--bits", type=float, help="HIGGS's budget, with the scales")
    parser.add_argument("--observer", help="how GPTQ chooses NVFP4's scales")
    parser.add_argument("--iters", type=int, default=200, help="auto-round's steps for each block")
    parser.add_argument("--batch", type=int, default=8, help="auto-round's windows in each step")
    parser.add_argument("--lr", type=float, help="auto-round's step size, by default 1 / iters")
    parser.add_argument("--v2", action="store_true", help="SignRoundV2, which searches for scales")
    arguments = parser.parse_args()
    JOBS[arguments.job](arguments)
