"""The size of the tiny models that are calibrated, and a KL that does not come from fp8kit."""

import torch
import transformers

from support import models

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 64}


def windows(folder, text, held_out):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids
    return torch.tensor(ids).view(18, 64)[(torch.arange(18) % 9 == 4) == held_out]


@torch.no_grad()
def kl(source, model, ids):
    original = models.load(source, dtype=torch.float32)
    p, q = (each(ids).logits.double().log_softmax(-1) for each in (original, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


class StoredWork:
    """What an interrupted run has left. As the next run's `progress`, it notes what that redoes."""

    def __init__(self, out):
        self.files = {p: p.stat().st_mtime_ns for p in out.glob(".fp8kit-calibration/*/[!.]*")}
        self.stages, self.redone = set(), set()

    def __call__(self, stage, done, total):
        self.stages.add(stage)
        still_there = (path for path in self.files if path.exists())
        self.redone |= {p for p in still_there if p.stat().st_mtime_ns != self.files[p]}
