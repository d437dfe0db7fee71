"""Text that a model samples from its own distribution, for when the user gives none."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.one_query import OneQueryAttention
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress

# Changes the logits of some rows of the prompts, given those rows and how many tokens are drawn.
Bend: TypeAlias = Callable[[Tensor, int, Tensor], Tensor]

LENGTH = 128  # many short samples take less time than a few long ones
# The attention cache may take this many bytes for each parameter, or else `_SMALL_CACHE` bytes.
_CACHE_PER_PARAMETER, _SMALL_CACHE = 1.6, 1 << 29


def require_sampling(model: SimulatedModel) -> None:
    """Raise unless the model can write text of its own."""
    if not model.is_decoder:
        raise CheckpointError(f"a {model.class_name} cannot sample text of its own: give it `text`")
    first_token(model)


def sample(
    model: SimulatedModel, tokens: int, window: int, seed: int, progress: Progress
) -> Tensor:
    """Sequences of one length, with at least this many tokens. The same seed gives the same."""
    length = min(LENGTH, window, tokens)
    starts = torch.full((-(-tokens // length), 1), first_token(model))
    return continued(model, starts, length, seed, progress)


def continued(
    model: SimulatedModel,
    prompts: Tensor,
    length: int,
    seed: int,
    progress: Progress,
    bend: Bend = lambda rows, step, logits: logits,
) -> Tensor:
    """Each row of `prompts`, continued up to `length` tokens."""
    device, count = model.device, length - prompts.shape[1]
    narrow = SimulatedModel(model.plan, device, torch.bfloat16).roughly()  # which halves the cache
    rounds = -(-len(prompts) // _sequences_at_once(narrow, length))
    steps, generator = itertools.count(1), torch.Generator().manual_seed(seed)

    def draw(rows: Tensor, ids: Tensor, logits: Tensor) -> Tensor:
        """Make a drawn token the likeliest. torch's own draw takes a random number for each."""
        progress("Sampling text", next(steps), rounds * count)
        ends = bend(rows, ids.shape[1] - prompts.shape[1], logits).softmax(-1).cumsum_(-1)
        if ends[:, -1].isnan().any():
            raise CheckpointError(f"{model.source.path} gives NaN even before it is quantized")
        points = (1 - torch.rand(len(ends), 1, generator=generator)).to(device) * ends[:, -1:]
        return logits.scatter_(1, torch.searchsorted(ends, points), math.inf)

    with explained(model.source), OneQueryAttention():
        # A GPU would wait for the disk at every token, so it gets the whole model.
        on_cpu = device.type == "cpu"
        module: Any = narrow.module if on_cpu else build(model.plan, torch.bfloat16, device)[0]
        # The model's own settings would bend its distribution.
        module.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
            max_new_tokens=count, pad_token_id=first_token(model)
        )
        found = []
        for rows in torch.arange(len(prompts)).tensor_split(rounds):
            ids, drawing = prompts[rows].to(device), [functools.partial(draw, rows)]
            mask = torch.ones_like(ids)
            found.append(module.generate(ids, attention_mask=mask, logits_processor=drawing))
    return torch.cat(found).cpu()


def first_token(model: SimulatedModel) -> int:
    """The one from which the model starts a text of its own."""
    config = model.module.generation_config
    start = next(t for t in (config.bos_token_id, config.eos_token_id, 0) if t not in (None, []))
    start = start[0] if isinstance(start, list) else start
    if type(start) is not int or not 0 <= start < model.vocabulary:
        raise CheckpointError(
            f"the model's config gives the token id {start!r}, which it does not have"
        )
    return start


@torch.no_grad()
def _sequences_at_once(model: SimulatedModel, length: int) -> int:
    """As many as keep the cache small. Its size is measured, as architectures differ in it."""
    one, two = (_bytes_in(model.run(torch.ones(1, n).long(), use_cache=True)) for n in (1, 2))
    parameters = sum(tensor.size for tensor in model.source.tensors.values())
    room = max(_CACHE_PER_PARAMETER * parameters, _SMALL_CACHE)
    return max(1, int(room // max(1, one + (two - one) * (length - 1))))


def _bytes_in(found: object, depth: int = 6) -> int:
    """The bytes of the tensors in a model's output, or in any object within it."""
    if isinstance(found, Tensor):
        return found.nbytes
    if isinstance(found, dict):
        found = [part for key, part in found.items() if key != "logits"]
    parts = found if isinstance(found, list | tuple) else getattr(found, "__dict__", {}).values()
    return sum(_bytes_in(part, depth - 1) for part in parts) if depth else 0
