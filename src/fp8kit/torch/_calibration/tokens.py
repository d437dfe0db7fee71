"""The tokens to calibrate on, and those that are held out to measure the result."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.torch._calibration.model import Model
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.text import Progress, read, sample, tokenizer_in

_TOKENS, _HELD_OUT = 8192, 1024
_PARTS = (_TOKENS + _HELD_OUT) // _HELD_OUT  # one window in this many is held out
_FEWEST = 256
_WINDOW, _BATCH = 512, 2048  # in tokens
_MOST_READ = 1 << 18
_SEED = 1  # `evaluate` samples from 0, and must not measure the text that was fitted


class Tokens(NamedTuple):
    """Batches of token ids, each (sequences, length)."""

    fitted: list[Tensor]
    held_out: list[Tensor]


def sampled(model: Model, progress: Progress) -> Tokens:
    """Text from the model's own distribution. For this, all of the model is in memory."""
    dtype = torch.float32 if model.device.type == "cpu" else torch.bfloat16
    with explained(model.source):
        whole = build(model.source, dtype, False, model.device)[0]
        text = sample(whole, _TOKENS + _HELD_OUT, _window(model), progress, _SEED, at_once=72)
    rows = [row for batch in text.batches() for row in batch]
    if _starts_with_any_token(model):
        # Models treat their first token specially, so the text must not always have the same one.
        rows = [row[1:] if number % 4 else row[:-1] for number, row in enumerate(rows)]
    return _split(rows)


def _starts_with_any_token(model: Model) -> bool:
    try:
        return not tokenizer_in(model.source.folder or model.source.path)[1]
    except ValueError:  # sampling needs no tokenizer
        return False


def from_file(model: Model, path: Path) -> Tokens:
    """Windows that are spread evenly over the start of a file."""
    try:
        vocabulary = len(model.module.get_input_embeddings().weight)
    except NotImplementedError:  # it has several towers, as CLIP has
        raise CheckpointError(
            f"calibration runs a model on text alone, which a {type(model.module).__name__} "
            "does not take: quantize it without calibration"
        ) from None
    folder = model.source.folder or model.source.path
    text = read(path, folder, vocabulary, _MOST_READ, _window(model), _FEWEST)
    if text.tokens < _PARTS * text.window:
        text = read(path, folder, vocabulary, _MOST_READ, text.tokens // _PARTS)
    windows = [batch[0] for batch in text.batches() if batch.numel() == text.window]
    count = min(len(windows), (_TOKENS + _HELD_OUT) // text.window)
    return _split([windows[n * len(windows) // count] for n in range(count)])


def _window(model: Model) -> int:
    limit = model.source.count("max_position_embeddings", "n_positions", "max_seq_len")
    return min(_WINDOW, limit or _WINDOW)


def _split(windows: list[Tensor]) -> Tokens:
    fitted = [window for n, window in enumerate(windows) if n % _PARTS != _PARTS // 2]
    return Tokens(_batched(fitted, _BATCH), _batched(windows[_PARTS // 2 :: _PARTS], _WINDOW))


def _batched(windows: list[Tensor], tokens: int) -> list[Tensor]:
    runs = (torch.stack(list(run)) for _, run in itertools.groupby(windows, len))
    return [batch for run in runs for batch in run.split(max(1, tokens // run.shape[1]))]
