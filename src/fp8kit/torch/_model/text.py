"""The tokens that a model is measured on: a file's, or ones that it samples."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
import transformers
from torch import Tensor

# Called with a stage's name, the work that it has done, and its total.
Progress: TypeAlias = Callable[[str, int, int], None]

_PIECE = 1 << 16  # characters that are tokenized at once
_SAMPLED_LENGTH = 128  # many short samples take less time than a few long ones


class Text(NamedTuple):
    """`batches` gives the same (sequences, length) tensors of token ids on each call."""

    batches: Callable[[], Iterator[Tensor]]
    tokens: int
    window: int
    truncated: bool = False

    def swept(self, stage: str, progress: Progress) -> Iterator[Tensor]:
        done = 0
        progress(stage, done, self.tokens)
        for batch in self.batches():
            yield batch
            progress(stage, done := done + batch.numel(), self.tokens)


def tokenizer_in(folder: Path) -> tuple[Any, list[int]]:
    """A model's tokenizer, and the token that it puts before every text, if any."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        firsts = tokenizer.bos_token_id, tokenizer.cls_token_id
        # Many models expect each context to begin with the token that their tokenizer puts first.
        start = [t for t in tokenizer("a").input_ids[:1] if t in firsts]
    except Exception as error:  # the tokenizers library raises the bare class
        reason = " ".join(str(error).split())[:200]
        message = f"a text needs the tokenizer of {folder}, which cannot be read: {reason}"
        raise ValueError(message) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up
        raise ValueError(f"a text needs the tokenizer of {folder}, whose files are missing")
    return tokenizer, start


def read(
    path: Path, folder: Path, vocabulary: int, most: int | None, window: int, fewest: int = 2
) -> Text:
    """A UTF-8 file, which is read again for each pass and never held whole."""
    tokenizer, start = tokenizer_in(folder)

    def ids() -> Iterator[int]:
        with path.open(encoding="utf-8-sig") as file:
            pieces = iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")
            try:
                for piece in pieces:
                    yield from tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
            except UnicodeDecodeError as error:
                raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from None
            except Exception as error:
                raise ValueError(f"the tokenizer of {folder} fails on {path}: {error}") from error

    def batches() -> Iterator[Tensor]:
        rest = itertools.islice(ids(), most)
        while taken := list(itertools.islice(rest, window - len(start))):
            if max(start + taken) >= vocabulary:
                raise ValueError(
                    f"the tokenizer of {folder} has ids beyond the model's {vocabulary}"
                )
            yield torch.tensor([start + taken])

    found = sum(1 for _ in itertools.islice(ids(), most and most + 1))
    if found < fewest:
        raise ValueError(
            f"{path} has {found} token{'s' * (found != 1)}, and at least {fewest} are needed"
        )
    tokens = sum(batch.numel() for batch in batches())
    return Text(batches, tokens, window, most is not None and found > most)


def sample(
    model: Any, tokens: int, window: int, progress: Progress, seed: int = 0, at_once: int = 32
) -> Text:
    """Sample text from the model's own distribution, with a fixed seed."""
    length, config = min(_SAMPLED_LENGTH, window, tokens), model.generation_config
    known = (config.bos_token_id, config.eos_token_id, 0)
    start = next(t for t in known if t not in (None, []))
    start = start[0] if isinstance(start, list) else start
    if type(start) is not int or not 0 <= start < len(model.get_input_embeddings().weight):
        raise ValueError(f"the model's config gives the token id {start!r}, which it does not have")
    starts = torch.full((-(-tokens // length), 1), start).to(model.device).split(at_once)
    steps, total = itertools.count(1), len(starts) * (length - 1)

    def report(ids: Tensor, scores: Tensor) -> Tensor:
        progress("Sampling text", next(steps), total)
        return scores

    # The model's own settings would bend its distribution.
    model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=True, top_k=0, max_new_tokens=length - 1, pad_token_id=start
    )
    with torch.random.fork_rng(devices=[] if model.device.type == "cpu" else [model.device]):
        if model.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.cuda.default_generators[model.device.index].manual_seed(seed)
        rows = [
            model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[report])
            for ids in starts
        ]
    sampled, (whole, rest) = torch.cat(rows).cpu(), divmod(tokens, length)
    batches = [*sampled[:whole].split(window // length), *[sampled[whole:, :rest]] * bool(rest)]
    return Text(lambda: iter(batches), tokens, length)
