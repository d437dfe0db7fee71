"""The tokens to calibrate on, and those that are held out to measure the result."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint._planning import Store
from fp8kit.torch._model.sampling import continued, sample
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text, Tokenizer, read, require_outputs

_TOKENS, _HELD_OUT = 8192, 1024
SAMPLED = _TOKENS + _HELD_OUT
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
    """Text from the model's own distribution. The store keeps it for a run that resumes.

    From its first token, a chat model mostly writes openings of chats. So half of the sequences
    start with an ordinary word, drawn from the other half, and hold no special token.
    """
    start, special = _special_tokens(model)

    def kept(name: str, make: Callable[[], Tensor]) -> Tensor:
        if not (found := store.get(name)):
            store.put(name, **(found := {"ids": make().numpy()}))
        return torch.from_numpy(found["ids"])

    def from_words() -> Tensor:
        words = first[:, 1:][~torch.isin(first[:, 1:], torch.tensor(special, dtype=torch.long))]
        words = words if len(words) else first.flatten()
        drawn = words[torch.randint(len(words), (len(first), 1), generator=generator)]
        prompts = torch.cat(
            [torch.tensor(start, dtype=torch.long).expand(len(first), -1), drawn], 1
        )
        return continued(model, prompts, first.shape[1], _SEED, "Sampling prose", progress, special)

    half, generator = SAMPLED // 2, torch.Generator().manual_seed(_SEED)
    first = kept(
        "sampled text", lambda: sample(model, half, model.window(_WINDOW), _SEED, progress)
    )
    rows = torch.cat([first, kept("sampled prose", from_words)])
    # Short sequences are quick to sample. Joined into windows, they show attention far positions.
    return _split([part.flatten() for part in rows.split(model.window(_WINDOW) // rows.shape[1])])


def _special_tokens(model: SimulatedModel) -> tuple[list[int], list[int]]:
    """Those that start every text, and all of them."""
    try:
        tokenizer = Tokenizer(model.folder)
    except ValueError:  # sampling needs no tokenizer
        return [], []
    return tokenizer.start, [token for token in tokenizer.special if token < model.vocabulary]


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
