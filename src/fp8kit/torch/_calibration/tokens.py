"""The tokens to calibrate on, and those that are held out to measure the result."""

import itertools
import math
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint._planning import Store
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.sampling import LENGTH, continued, first_token
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text, Tokenizer, read, require_outputs

# Statistics need tokens in proportion to the widest layer's input, within these limits.
_PER_INPUT, _FEWEST_TOKENS, _MOST_TOKENS = 9, 4096, 24576
_HELD_OUT = 1024
_PARTS = 9  # of a short text, one window in this many is held out
_HOT = 1.25  # a temperature at which a model writes text that it finds hard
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


def one_by_one(batches: Iterable[Tensor]) -> list[Tensor]:
    """Each window as a batch of its own."""
    return [window for batch in batches for window in batch.split(1)]


def wanted(model: SimulatedModel, asked: int | None) -> int:
    """How many tokens to use, with those that are held out."""
    inputs = (x.in_features for x in model.linears.values() if isinstance(x, FileLinear))
    widest = max(inputs, default=0)
    return (asked or min(_MOST_TOKENS, max(_FEWEST_TOKENS, _PER_INPUT * widest))) + _HELD_OUT


def sampled(model: SimulatedModel, count: int, store: Store, progress: Progress) -> Tokens:
    """Text that the model writes. The store keeps it for a run that resumes.

    From its first token, a chat model mostly writes openings of chats, and real text is more varied
    than any model's. So most sequences start with a random token and hold no special one, and most
    of those are written hot.
    """
    if not (found := store.get("sampled text")):
        store.put("sampled text", **(found := {"ids": _windows(model, count, progress).numpy()}))
    windows = list(torch.from_numpy(found["ids"]))
    # None that is held out is hot, so that the figure is that of ordinary text.
    cool = [n for n in range(len(windows)) if n % 2 == 0]
    return _split(windows, set(cool[: max(1, _HELD_OUT // len(windows[0]))]))


def _windows(model: SimulatedModel, count: int, progress: Progress) -> Tensor:
    """In turn: one that is the model's own, a hot one of prose, a cool one, and a hot one."""
    length = min(LENGTH, window := model.window(_WINDOW))
    # Short sequences are quick to sample. Joined into windows, they show attention far positions.
    joined = window // length
    kinds = (torch.arange(-(-count // (joined * length))) % 4).repeat_interleave(joined)[:, None]
    start, special, known = _tokens_of(model)
    words = torch.ones(known).index_fill_(0, torch.tensor(special, dtype=torch.long), 0)
    generator = torch.Generator().manual_seed(_SEED)
    drawn = words.multinomial(len(kinds), replacement=True, generator=generator)[:, None]

    def bend(rows: Tensor, step: int, logits: Tensor) -> Tensor:
        kind = kinds[rows].to(logits.device)
        if start and not step:  # prose has its random word after the tokens that start every text
            forced = torch.full_like(logits, -math.inf).scatter_(1, drawn[rows].to(kind.device), 0)
            return torch.where(kind > 0, forced, logits)
        logits[:, special] = torch.where(kind > 0, -math.inf, logits[:, special])
        return logits.div_(torch.where(kind % 2 == 1, _HOT, 1.0))

    prompts = torch.where(kinds > 0, drawn, first_token(model))
    prompts = torch.tensor([start] * len(kinds)) if start else prompts
    return continued(model, prompts, length, _SEED, progress, bend).view(-1, joined * length)


def _tokens_of(model: SimulatedModel) -> tuple[list[int], list[int], int]:
    """Those that start every text, all special ones, and how many there are in all."""
    try:
        tokenizer = Tokenizer(model.folder)
    except ValueError:  # sampling needs no tokenizer
        return [], [], model.vocabulary
    count = min(tokenizer.count, model.vocabulary)
    return tokenizer.start, [token for token in tokenizer.special if token < count], count


def from_file(model: SimulatedModel, path: Path, most: int) -> Tokens:
    """About `most` tokens, in windows that are spread evenly over the start of a file."""
    # With one output for each window, the held-out tokens must make up several windows.
    window, least = (_SHORT_WINDOW, _PARTS * 8) if model.has_one_output else (_WINDOW, _PARTS)
    text = read(path, model, max(_MOST_READ, most), model.window(window), _FEWEST)
    if text.tokens < least * text.window:
        text = read(path, model, _MOST_READ, max(text.tokens // least, _SHORTEST_WINDOW))
    require_outputs(model, text, path, least)
    windows = [batch[0] for batch in text.batches()]
    count = min(len(windows), round(most * len(windows) / text.tokens))
    ending = 0 if model.is_decoder else len(Tokenizer(model.folder).end)
    fewest_parts = _PARTS if count == len(windows) else 2
    windows = [windows[n * len(windows) // count] for n in range(count)]
    parts = min(count, max(fewest_parts, round(sum(map(len, windows)) / _HELD_OUT)))
    return _split(windows, range(parts // 2, count, parts), ending)


def _split(windows: list[Tensor], held_out: Container[int], ending: int = 0) -> Tokens:
    """`ending` counts the special tokens that end each window."""
    fitted = [window for n, window in enumerate(windows) if n not in held_out]
    # Each length makes a batch, and each batch takes two threads, so records are cut to a few.
    if len(set(map(len, fitted))) > _MOST_LENGTHS:
        fitted = [_cut(window, ending) for window in fitted]
    fitted.sort(key=len)
    runs = (torch.stack(list(run)) for _, run in itertools.groupby(fitted, len))
    batches = [batch for run in runs for batch in run.split(max(1, _BATCH // run.shape[1]))]
    return Tokens(batches, Text.of([x[None] for n, x in enumerate(windows) if n in held_out]))


def _cut(window: Tensor, ending: int) -> Tensor:
    """The window's start and its ending, with a length of two or three times a power of two."""
    dropped = len(window) % (1 << max(0, len(window).bit_length() - 2))
    return torch.cat([window[: len(window) - dropped - ending], window[len(window) - ending :]])
