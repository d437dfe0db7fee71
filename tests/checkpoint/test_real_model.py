"""The main job, on a real model from the Hub."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from support import models
from support.checkpoints import dequantized, tensors_in
from support.commands import process

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original():
    try:
        return huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{NAME} cannot be fetched: {error}")


def test_smollm2_by_its_hub_name(original, tmp_path):
    out = tmp_path / "fp8"
    done = process("quantize", NAME, out, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "ml_dtypes"}
    assert "100%" in done.stderr
    assert "269.1 MB -> 163.2 MB" in done.stdout
    assert "model.embed_tokens.weight (embedding)" in done.stdout

    before, after = tensors_in(Path(original)), dequantized(out, torch.float64)
    errors = {n: ((after[n] - w).norm() / w.double().norm()).item() for n, w in before.items()}
    worst = max(errors, key=errors.get)
    assert f"Worst error: {errors[worst]:.2%} (relative RMS) in {worst}" in done.stdout

    models.assert_loads_exactly(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = models.load(out).generate(**prompt, max_new_tokens=10, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
