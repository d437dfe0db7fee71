"""The tokens that a model is run on, and reading them from a file."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

import torch
import transformers
from torch import Tensor

from fp8kit.torch._model.simulated import SimulatedModel

# Called with a stage's name, the work that it has done, and its total.
Progress: TypeAlias = Callable[[str, int, int], None]

_PIECE = 1 << 16  # characters that are tokenized at once
_RECORD_FILES = (".jsonl", ".ndjson", ".json")
_RECORD = 'each line must be a JSON object with "text", a string, or "messages", a list'


class Text(NamedTuple):
    """`batches` gives the same (sequences, length) tensors of token ids on each call."""

    batches: Callable[[], Iterator[Tensor]]
    tokens: int
    window: int
    truncated: bool = False

    @staticmethod
    def of(batches: Sequence[Tensor]) -> "Text":
        tokens = sum(batch.numel() for batch in batches)
        return Text(lambda: iter(batches), tokens, max(batch.shape[1] for batch in batches))

    @property
    def windows(self) -> int:
        return sum(map(len, self.batches()))

    def with_progress(self, stage: str, progress: Progress) -> Iterator[Tensor]:
        done = 0
        progress(stage, done, self.tokens)
        for batch in self.batches():
            yield batch
            progress(stage, done := done + batch.numel(), self.tokens)


class Tokenizer:
    """A model's tokenizer.

    Attributes:
        start: The tokens that it puts before every text. Models expect them in each context.
        end: The tokens that it puts after every text. Encoders expect those too.
        special: The tokens that are no text, such as those of a chat template.
        count: How many tokens it has.
        longest: The most tokens that it says its model takes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._own = own = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
            ids, bare = (own("a", add_special_tokens=x).input_ids for x in (True, False))
        except Exception as error:  # the tokenizers library raises the bare class
            reason = " ".join(str(error).split())[:200]
            message = f"a text needs the tokenizer of {folder}, which cannot be read: {reason}"
            raise ValueError(message) from error
        if len(own) <= len(own.all_special_ids):  # transformers makes one up
            raise ValueError(f"a text needs the tokenizer of {folder}, whose files are missing")
        at = next((n for n in range(len(ids)) if ids[n : n + len(bare)] == bare), 0)
        self.start: list[int] = ids[:at]
        self.end: list[int] = ids[at + len(bare) :]
        self.special: list[int] = [n for n, x in own.added_tokens_decoder.items() if x.special]
        self.count: int = len(own)
        self.longest: int = own.model_max_length

    def ids(self, text: str, place: str) -> list[int]:
        try:
            return list(self._own(text, add_special_tokens=False, verbose=False).input_ids)
        except Exception as error:
            raise ValueError(f"the tokenizer of {self.folder} fails on {place}: {error}") from error

    def chat(self, record: dict[str, Any], place: str) -> list[int]:
        """A conversation as the model sees it, with whatever special tokens its template gives."""
        if not self._own.chat_template:
            raise ValueError(
                f'{place} has "messages", and the tokenizer of {self.folder} has no chat template: '
                'give records with "text"'
            )
        messages = record["messages"]
        if not all(isinstance(each, dict) and "role" in each for each in messages):
            raise ValueError(f'each message on {place} must be an object with "role" and "content"')
        try:
            tools = record.get("tools")
            tools = json.loads(tools or "null") if isinstance(tools, str) else tools
            text = self._own.apply_chat_template(messages, tools, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template fails on {place}: {error}") from error
        return self.ids(str(text), place)


class _Document(NamedTuple):
    """A plain file, or one record. Only a chat's `ids` have the special tokens around it."""

    ids: Iterator[int]
    is_chat: bool = False


def read(path: Path, model: SimulatedModel, most: int | None, window: int, fewest: int = 2) -> Text:
    """The first `most` tokens of a file, which is read again for each pass and never held whole.

    Each record of a .jsonl file starts a window of its own.
    """
    vocabulary, tokenizer = model.vocabulary, Tokenizer(model.folder)
    end = [] if model.is_decoder else tokenizer.end
    if not model.is_decoder:  # RoBERTa's config counts two positions that no token can take
        window = min(window, tokenizer.longest)
    if window <= len(tokenizer.start + end):
        raise ValueError(f"a window of {window} holds only the tokenizer's special tokens")

    def windows(left: int | None) -> Iterator[tuple[list[int], list[int]]]:
        """The tokens that start each window, and the text's."""
        for ids, is_chat in _documents(path, tokenizer):
            start = [] if is_chat else tokenizer.start
            while True:
                room = window - len(start + end)
                if not (taken := list(itertools.islice(ids, min(room, left or room)))):
                    break
                yield start, taken
                start = tokenizer.start
                if left is not None and (left := left - len(taken)) <= 0:
                    return

    def batches() -> Iterator[Tensor]:
        for start, taken in windows(most):
            if max(ids := start + taken + end) >= vocabulary:
                raise ValueError(
                    f"the tokenizer of {model.folder} has ids beyond the model's {vocabulary}"
                )
            yield torch.tensor([ids])

    found = sum(len(taken) for _, taken in windows(most and most + 1))
    if found < fewest:
        raise ValueError(
            f"{path} has {found} token{'s' * (found != 1)}, and at least {fewest} are needed"
        )
    tokens = sum(batch.numel() for batch in batches())
    return Text(batches, tokens, window, most is not None and found > most)


def require_outputs(model: SimulatedModel, text: Text, path: Path, fewest: int) -> None:
    """Raise if a model with one output for each window would give too few to measure."""
    if (windows := text.windows) < fewest:
        raise ValueError(
            f"a {model.class_name} gives one output for each window or record, and what is read "
            f"of {path} has {windows}, where at least {fewest} are needed: give it more text"
        )


def _documents(path: Path, tokenizer: Tokenizer) -> Iterator[_Document]:
    with path.open(encoding="utf-8-sig") as file:
        if path.suffix.lower() not in _RECORD_FILES:
            pieces = _decoded(path, iter(lambda: file.read(_PIECE) + file.readline(_PIECE), ""))
            yield _Document(id for piece in pieces for id in tokenizer.ids(piece, str(path)))
            return
        for number, line in enumerate(_decoded(path, file), 1):
            if number == 1 and line.lstrip().startswith("["):
                raise ValueError(f"{path} holds one JSON array, and {_RECORD}")
            if line.strip():
                yield _record(line, f"line {number} of {path}", tokenizer)


def _decoded(path: Path, pieces: Iterator[str] | TextIO) -> Iterator[str]:
    try:
        yield from pieces
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from None


def _record(line: str, place: str, tokenizer: Tokenizer) -> _Document:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON ({error.msg}): {_RECORD}") from None
    match record:
        case {"messages": [_, *_]}:
            return _Document(iter(tokenizer.chat(record, place)), is_chat=True)
        case {"text_pair": _}:
            raise ValueError(f'{place} has "text_pair", and fp8kit gives a model only single texts')
        case {"text": str(text)}:
            ids, start, end = tokenizer.ids(text, place), tokenizer.start, tokenizer.end
            # A text that has been through a template has these tokens already.
            ids = ids[len(start) :] if ids[: len(start)] == start else ids
            return _Document(iter(ids[: -len(end)] if end and ids[-len(end) :] == end else ids))
        case {"messages": []}:
            return _Document(iter(()))
        case {"text": other} | {"messages": other}:
            raise ValueError(f"{place} has {json.dumps(other)[:40]} as its content: {_RECORD}")
    found = f"the keys {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
    raise ValueError(f"{place} has {found}: {_RECORD}")
