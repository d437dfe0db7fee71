"""Finds where a factor can move from one tensor into the next, with no change to the outputs.

Nothing here knows an architecture. Multiplying a channel by `s` changes the loss, to first order,
by `(s - 1) * sum(value * gradient)`. If that sum is the same for what one module gives and for what
some layers take, in every channel, and it has no other use, a factor can move between them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8kit.torch._calibration.layers import is_expert
from fp8kit.torch._calibration.uses import Uses
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.gradients import run_backward
from fp8kit.torch._model.places import find_places
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

_TOLERANCE = 1e-3
_SMALLEST_HEAD = 4


class Fold(NamedTuple):
    """Some layers take one input, which a norm or a layer gives. Names are the checkpoint's.

    Attributes:
        offset: What a norm adds to its gain.
        channels: For each column of the takers, the giver's output that it comes from.
        squares: For each column, the sum of the squares of its inputs.
    """

    giver: str
    bias: str | None
    takers: tuple[str, ...]
    offset: float
    channels: Tensor
    squares: Tensor


class _Sums:
    """For each input and output of a layer, `value * gradient` summed over the tokens."""

    def __init__(self, layer: FileLinear) -> None:
        self._layer = layer
        self.taken, self.squares = torch.zeros(2, layer.in_features, dtype=torch.float64)
        self.given = torch.zeros(layer.out_features, dtype=torch.float64)

    def __call__(self, x: Tensor, of_input: Tensor, of_output: Tensor) -> None:
        def total(terms: Tensor) -> Tensor:
            return terms.reshape(-1, terms.shape[-1]).sum(0).cpu()

        self.taken += total(x * of_input)
        self.squares += total(x.square())
        self.given += total(self._layer.forward(x) * of_output)


def find_folds(original: SimulatedModel, text: Text, progress: Progress) -> list[Fold]:
    """Each tensor gives in at most one fold, and takes in at most one."""
    model = original.under(original.plan)  # a copy, whose modules are changed here
    stored = model.source.tensors
    layers = {x: x.stored.name for x in model.linears.values() if isinstance(x, FileLinear)}
    vectors = find_places(model.module, stored).vectors
    norms = {
        model.module.get_submodule(path.removesuffix(".weight")).requires_grad_(): name
        for path, name in vectors.items()
        if path.endswith(".weight")
    }
    names, sums = layers | norms, {layer: _Sums(layer) for layer in layers}
    for layer in layers:
        layer.observer = sums[layer]
    with Uses(names) as uses:
        run_backward(model, text, "Finding factors", progress)
    idle = [layer for layer in layers if not sums[layer].squares.any()]

    folds, taken = [], set[FileLinear]()
    for giver, name in names.items():
        takers = list(uses.takers[giver])
        if len({layer.in_features for layer in takers}) != 1 or giver in uses.hidden:
            continue
        if giver in takers or not taken.isdisjoint(takers) or _may_join(idle, takers, name):
            continue
        wanted = functools.reduce(torch.add, (sums[layer].taken for layer in takers))
        matches = (
            (offset, channels)
            for offset, given in ([(0.0, sums[giver].given)] if giver in sums else _of_norm(giver))
            for channels in _layouts(len(given), len(wanted))
            if _agree(given, wanted, channels)
        )
        if match := next(matches, None):
            bias = f"{name.removesuffix('.weight')}.bias"
            squares = functools.reduce(torch.add, (sums[layer].squares for layer in takers))
            members = tuple(names[layer] for layer in takers)
            folds.append(Fold(name, bias if bias in stored else None, members, *match, squares))
            taken.update(takers)
    return folds


def _may_join(idle: Sequence[FileLinear], takers: Sequence[FileLinear], giver: str) -> bool:
    """Whether a layer that was not called might take the same input: for other text, or images."""
    block, of_experts = giver.rsplit(".", 2)[0], any(is_expert(x.stored.name) for x in takers)
    return any(
        layer.stored.name.startswith(f"{block}.")
        and layer.in_features == takers[0].in_features
        and layer not in takers
        and (of_experts or not is_expert(layer.stored.name))
        for layer in idle
    )


def _of_norm(norm: nn.Module) -> Iterator[tuple[float, Tensor]]:
    """The sums for a norm's outputs, if its gain is its weight, and if it is 1 more than that."""
    gain, bias = norm.get_parameter("weight"), getattr(norm, "bias", None)
    for offset in (0.0, 1.0) if gain.grad is not None else ():
        given = (gain + offset) * gain.grad  # type: ignore[operator]
        if isinstance(bias, Tensor) and bias.grad is not None and bias.shape == gain.shape:
            given = given + bias * bias.grad
        yield offset, given.detach().double().cpu()


def _layouts(outputs: int, inputs: int) -> Iterator[Tensor]:
    """The ways in which models lead outputs to inputs, each as the output for every input."""
    columns = torch.arange(inputs)
    if outputs >= inputs:  # all of them, or one end of a fused layer
        yield from (columns + start for start in {0, outputs - inputs})
    for size in (size for size in range(_SMALLEST_HEAD, inputs) if not inputs % size):
        head, within = columns // size, columns % size
        # Several of attention's heads may share their values, which may follow queries and keys.
        for values in {outputs, (outputs - inputs) // 2}:
            if 0 < values < inputs and not (inputs % values or values % size):
                yield outputs - values + head // (inputs // values) * size + within
        if outputs == 3 * inputs:  # each head has its query, key and value side by side
            yield (3 * head + 2) * size + within


def _agree(given: Tensor, taken: Tensor, channels: Tensor) -> bool:
    wanted, used = torch.zeros_like(given).index_add_(0, channels, taken), channels.unique()
    return bool((given - wanted)[used].norm() < _TOLERANCE * wanted.norm())
