"""The tokens to calibrate on, and those that are held out to measure the result."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint._planning import Store
from fp8kit.torch._model.sampling import sample
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text, Tokenizer, read, require_outputs

_TOKENS, _HELD_OUT = 8192, 1024
_PARTS = (_TOKENS + _HELD_OUT) // _HELD_OUT  # one window in this many is held out
_FEWEST = 256
_WINDOW, _BATCH = 512, 2048  # in tokens
_SHORT_WINDOW, _SHORTEST_WINDOW = 64, 16
_MOST_LENGTHS = 8
_MOST_READ = 1 << 18
_SEED = 1  # `evaluate` samples from 0, and must not measure the text that was fitted


class Tokens(NamedTuple):
    """`fitted` are batches of token ids, each (sequences, length)."""

    fitted: list[Tensor]
    held_out: Text


def sampled(model: SimulatedModel, store: Store, progress: Progress) -> Tokens:
    """Text from the model's own distribution. The store keeps it for a run that resumes."""
    if not (found := store.get("sampled text")):
        ids = sample(model, _TOKENS + _HELD_OUT, model.window(_WINDOW), _SEED, progress)
        store.put("sampled text", **(found := {"ids": ids.numpy()}))
    rows = list(torch.from_numpy(found["ids"]))
    if _starts_with_any_token(model):
        # Models treat their first token specially, so the text must not always have the same one.
        rows = [row[1:] if number % 4 else row[:-1] for number, row in enumerate(rows)]
    return _split(rows)


def _starts_with_any_token(model: SimulatedModel) -> bool:
    try:
        return not Tokenizer(model.folder).start
    except ValueError:  # sampling needs no tokenizer
        return False


def from_file(model: SimulatedModel, path: Path) -> Tokens:
    """Windows that are spread evenly over the start of a file."""
    # With one output for each window, the held-out tokens must make up several windows.
    window, least = (_SHORT_WINDOW, _PARTS * 8) if model.has_one_output else (_WINDOW, _PARTS)
    text = read(path, model, _MOST_READ, model.window(window), _FEWEST)
    if text.tokens < least * text.window:
        text = read(path, model, _MOST_READ, max(text.tokens // least, _SHORTEST_WINDOW))
    require_outputs(model, text, path, least)
    windows = [batch[0] for batch in text.batches()]
    count = min(len(windows), round((_TOKENS + _HELD_OUT) * len(windows) / text.tokens))
    ending = 0 if model.is_decoder else len(Tokenizer(model.folder).end)
    return _split([windows[n * len(windows) // count] for n in range(count)], ending)


def _split(windows: list[Tensor], ending: int = 0) -> Tokens:
    """`ending` counts the special tokens that end each window."""
    fitted = [window for n, window in enumerate(windows) if n % _PARTS != _PARTS // 2]
    # Each length makes a batch, and each batch takes two threads, so records are cut to a few.
    if len(set(map(len, fitted))) > _MOST_LENGTHS:
        fitted = [_cut(window, ending) for window in fitted]
    fitted.sort(key=len)
    runs = (torch.stack(list(run)) for _, run in itertools.groupby(fitted, len))
    batches = [batch for run in runs for batch in run.split(max(1, _BATCH // run.shape[1]))]
    return Tokens(batches, Text.of([window[None] for window in windows[_PARTS // 2 :: _PARTS]]))


def _cut(window: Tensor, ending: int) -> Tensor:
    """The window's start and its ending, with a length of two or three times a power of two."""
    dropped = len(window) % (1 << max(0, len(window).bit_length() - 2))
    return torch.cat([window[: len(window) - dropped - ending], window[len(window) - ending :]])
