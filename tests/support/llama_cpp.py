"""Runs llama.cpp's own converter and runtime."""

import contextlib
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers

from support.needs import ROOT

PROMPT = "The quick brown fox jumps over the lazy dog, and then it"


def write_tokenizers(folder, size):
    """One of each kind, since the converter wants a different kind for each architecture."""
    import sentencepiece

    text = str(ROOT / "LICENSE")
    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_prefix=str(folder / "tokenizer"),
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (pairs := tokenizers.ByteLevelBPETokenizer()).train([text], size, show_progress=False)
    pairs.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def convert(checkout, folder, *options):
    """The GGUF of a model. The converter runs in this process, as its imports take seconds."""
    script, out = checkout / "convert_hf_to_gguf.py", folder.with_suffix(".gguf")
    line = [str(script), str(folder), "--outfile", str(out), *options]
    # It knows published tokenizers by their hashes, and the tiny models' is none of those.
    known = mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2")
    is_tiny = (folder / "tokenizer.model").exists()
    with mock.patch.object(sys, "argv", line), known if is_tiny else contextlib.nullcontext():
        runpy.run_path(str(script), run_name="__main__")
    return out


def weights_in(file):
    """Each tensor in float32, as llama.cpp's own reader decodes it, and the name of its type."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    found = {}
    for name, tensor in stored.items():
        if not name.endswith("scale"):
            values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            if name.endswith(".weight") and (scale := stored.get(f"{name[:-7]}.scale")):
                values = values * scale.data.reshape(-1, *[1] * (values.ndim - 1))
            found[name] = values, tensor.tensor_type.name
    return found


def run(program, file):
    """The tokens of the prompt, and the logits that follow them."""
    options = "-p", PROMPT, "-t", "1", "-c", "128", "--no-warmup", "--tensor-filter", "none"
    saving = "--save-logits", "--logits-output-dir", file.parent
    subprocess.run([program, "-m", file, *options, *saving], check=True, capture_output=True)
    stem = file.parent / f"llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


@torch.no_grad()
def logits_of(folder, tokens):
    """What transformers gives after these tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model(torch.tensor(tokens[None]).long()).logits[0, -1].numpy()
