"""`watch`: what quantizing does to each tensor of a training run."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8kit._backends.protocol import Parts
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.recipe import ROLES, Role
from fp8kit.torch._training import experts
from fp8kit.torch._training.delayed import amax_of
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.quantizing import OBSERVERS, Observer

_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class OperandStats:
    """One tensor of one layer, over all the calls that were watched.

    A tensor enters two products, and may be quantized in other blocks for each. Every figure is
    then the larger of the two. Under a Hadamard transform, the second is the transformed tensor.

    Attributes:
        amax: The largest magnitude, or NaN if there was one.
        flushed: The share of values that were not zero and became so.
        clipped: The share of values beyond the largest that their scale can hold.
        error: `norm(quantized - original) / norm(original)`. Inf or NaN in a tensor makes it NaN.
    """

    __module__ = "fp8kit.torch"

    amax: float
    flushed: float
    clipped: float
    error: float


class _Totals(NamedTuple):
    """A running amax, and sums of the elements, flushed, clipped, squared errors and squares."""

    amax: Tensor
    sums: Tensor

    def figures(self) -> Tensor:
        """The fields of `OperandStats`."""
        count, flushed, clipped, error, norm = self.sums.cpu()
        relative = (error / norm).sqrt() if norm else norm
        return torch.stack([self.amax.cpu(), flushed / count, clipped / count, relative])


class Watch:
    """What `watch` has recorded. Print it to see the tensors with the largest errors."""

    __module__ = "fp8kit.torch"

    def __init__(self) -> None:
        self._totals: dict[str, dict[Role, dict[object, _Totals]]] = {}

    @property
    def layers(self) -> dict[str, dict[str, OperandStats]]:
        """By layer, and then by `"input"`, `"weight"` or `"gradient"`."""

        def worst(copies: dict[object, _Totals]) -> OperandStats:
            figures = torch.stack([totals.figures() for totals in copies.values()])
            return OperandStats(*figures.amax(0).tolist())

        return {
            name: {role: worst(roles[role]) for role in ROLES if role in roles}
            for name, roles in self._totals.items()
        }

    def flat(self) -> dict[str, float]:
        """Every figure under a key such as `"mlp.up/gradient/flushed"`, for a logger."""
        return {
            f"{name}/{role}/{figure}": value
            for name, roles in self.layers.items()
            for role, stats in roles.items()
            for figure, value in vars(stats).items()
        }

    def __repr__(self) -> str:
        rows = [(f"{n} {role}", x) for n, roles in self.layers.items() for role, x in roles.items()]
        rows.sort(key=lambda row: -math.inf if math.isnan(row[1].error) else -row[1].error)
        width = max((len(label) for label, _ in rows[:_SHOWN]), default=0)
        lines = [
            f"{label:{width}} {x.error:8.2%} {x.flushed:8.2%} {x.clipped:8.2%} {x.amax:9.3g}"
            for label, x in rows[:_SHOWN]
        ]
        return "\n".join([f"{'':{width}}    error  flushed  clipped      amax", *lines])

    @torch.no_grad()
    def _observe(
        self, name: str, role: Role, original: Tensor, quantized: Parts, by_columns: bool
    ) -> None:
        """Compare a matrix with the very codes and scales that a layer has made of it."""
        if (scheme := quantized.scheme) is None or not original.numel():
            return
        x = original.float() * 1  # a plain tensor, whatever its class
        top = torch.full_like(x, scheme.format._max_code, dtype=torch.uint8)
        values, limit = (
            dequantize(ScaledArray(codes, quantized.scale, scheme))
            for codes in (quantized.data.array, top)
        )
        # The margin allows for the rounding of a scale.
        counted = (values == 0) & (x != 0), x.abs() > limit * (1 + 2**-20)
        squares = (each.double().square() for each in (values - x, x))
        terms = torch.ones_like(top), *counted, *squares
        amax, sums = amax_of(x), torch.stack([term.sum(dtype=torch.float64) for term in terms])
        copies = self._totals.setdefault(name, {}).setdefault(role, {})
        if earlier := copies.get(key := (scheme, by_columns)):
            amax, sums = amax.maximum(earlier.amax), sums + earlier.sums
        copies[key] = _Totals(amax, sums)


@contextlib.contextmanager
def watch(model: nn.Module) -> Iterator[Watch]:
    """Record how each FP8 layer's input, weight and gradient are quantized, within the block.

    Results are those of eager mode, in which code from `torch.compile` also runs within the block.
    A gradient is recorded if both its forward and its backward pass run there.
    Once the block ends, nothing is left behind.

    >>> layer = Linear(2, 1, bias=False)
    >>> with watch(nn.Sequential(layer)) as stats:
    ...     layer(torch.tensor([1e-9, 1.0])).backward()
    >>> stats.layers["0"]["input"].flushed
    0.5
    """
    stats = Watch()
    modules = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear) or experts.recipe_in(module)
    }
    if not modules:
        raise ValueError("the model has no FP8 layer to watch: convert it first")
    with contextlib.ExitStack() as undo:
        # Dynamo would compile the model again for each layer's key.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in modules.items():
            if "_is_watched" not in vars(module):  # or else an enclosing `watch` has set it
                vars(module)["_is_watched"] = True
                undo.callback(delattr, module, "_is_watched")
            key, is_layer = str(id(module)), isinstance(module, Linear)
            for suffix in [""] if is_layer else [f".{x}" for x in experts.stack_names(module)]:
                observer = functools.partial(stats._observe, name + suffix)
                undo.enter_context(_observing(key + suffix, observer))
        yield stats


@contextlib.contextmanager
def _observing(key: str, observer: Observer) -> Iterator[None]:
    OBSERVERS.setdefault(key, []).append(observer)
    try:
        yield
    finally:
        OBSERVERS[key].remove(observer)
        if not OBSERVERS[key]:
            del OBSERVERS[key]
