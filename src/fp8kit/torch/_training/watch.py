"""`watch`: what quantizing does to each tensor of a training run."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec.recipe import ROLES, Recipe
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.torch._training import experts, tensor_parallel
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.operands import GRADIENT, INPUT, WEIGHT, amax_of

_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class OperandStats:
    """One tensor of one layer, over all the calls that were watched.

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


class Watch:
    """What `watch` has recorded. Print it to see the tensors with the largest errors."""

    __module__ = "fp8kit.torch"

    def __init__(self) -> None:
        # The amax, and sums of the elements, the flushed, the clipped, and both kinds of squares.
        self._totals: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    @property
    def layers(self) -> dict[str, dict[str, OperandStats]]:
        """By layer, and then by `"input"`, `"weight"` or `"gradient"`."""
        found: dict[str, dict[str, OperandStats]] = defaultdict(dict)
        for (name, role), (amax, sums) in self._totals.items():
            count, flushed, clipped, error, norm = sums.tolist()
            shares = flushed / count, clipped / count, math.sqrt(error / norm) if norm else 0.0
            found[name][ROLES[role]] = OperandStats(float(amax), *shares)
        return dict(found)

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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _see_layer(self, name: str, layer: Linear, inputs: Any, options: Any, y: Tensor) -> None:
        x, peaks = inputs[0] if inputs else options["input"], [None] * len(ROLES)
        if layer._history:
            peaks = list(layer._history.peaks if layer.training else [None] * len(ROLES))
        note = functools.partial(self._note, name, layer.recipe)
        note(INPUT, [x], peaks[INPUT])
        note(WEIGHT, [layer.weight], peaks[WEIGHT])
        if y.requires_grad:
            y.register_hook(lambda gradient: note(GRADIENT, [gradient], peaks[GRADIENT]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _see_experts(
        self,
        name: str,
        recipe: Recipe,
        stack: str,
        x: Tensor,
        weights: Tensor,
        ends: Tensor,
        y: Tensor,
    ) -> None:
        note, borders = functools.partial(self._note, f"{name}.{stack}", recipe), ends.tolist()
        note(INPUT, x.tensor_split(borders))
        note(WEIGHT, weights.mT.unbind())
        if y.requires_grad:
            y.register_hook(lambda gradient: note(GRADIENT, gradient.tensor_split(borders)))

    @torch.no_grad()
    def _note(
        self,
        name: str,
        recipe: Recipe,
        role: int,
        tensors: Sequence[Any],
        peak: Tensor | None = None,
    ) -> None:
        """Quantize again as the layer does, to nearest, so that no random bits are used up."""
        if (scheme := recipe._schemes[role]) is None:
            return
        scheme = unpacked_scheme(scheme)
        for tensor in tensors:
            x = tensor.to_local() if tensor_parallel.is_distributed(tensor) else tensor
            if not x.numel():
                continue
            x = x.reshape(-1, x.shape[-1]).float() * 1  # a plain tensor, whatever its class
            amax, scale = amax_of(x), None
            if peak is not None and amax.isfinite() and peak > 0:
                scale = quantize(peak.to(x.device), scheme).scale.float()
            scaled = quantize(x, scheme, scale=scale)
            top = torch.full_like(x, scheme.format._max_code, dtype=torch.uint8)
            limit = dequantize(
                ScaledArray(top, scaled.scale, scheme, tensor_scale=scaled.tensor_scale)
            )
            values = dequantize(scaled)
            # The margin allows for the rounding of a scale.
            counted = (values == 0) & (x != 0), x.abs() > limit * (1 + 2**-20)
            squares = (each.double().square() for each in (values - x, x))
            parts = torch.ones_like(top), *counted, *squares
            sums = torch.stack([part.sum(dtype=torch.float64) for part in parts])
            earlier = self._totals.get((name, role), (amax, torch.zeros_like(sums)))
            self._totals[name, role] = amax.maximum(earlier[0]), sums + earlier[1]


@contextlib.contextmanager
def watch(model: nn.Module) -> Iterator[Watch]:
    """Record how each FP8 layer's input, weight and gradient are quantized, within the block.

    Results are those of eager mode, in which code from `torch.compile` also runs within the block.
    Once the block ends, nothing is left behind.

    >>> layer = Linear(2, 1, bias=False)
    >>> with watch(nn.Sequential(layer)) as stats:
    ...     layer(torch.tensor([1e-9, 1.0])).backward()
    >>> stats.layers["0"]["input"].flushed
    0.5
    """
    stats, modules = Watch(), dict(model.named_modules())
    if not any(isinstance(each, Linear) or experts.recipe_in(each) for each in modules.values()):
        raise ValueError("the model has no FP8 layer to watch: convert it first")
    with contextlib.ExitStack() as undo:
        # Code that is already compiled would not notice the new hooks, and record nothing.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in modules.items():
            if isinstance(module, Linear):
                # First in line, since FSDP2's own hook frees the weight.
                see = functools.partial(stats._see_layer, name)
                undo.enter_context(
                    module.register_forward_hook(see, prepend=True, with_kwargs=True)
                )
            elif recipe := experts.recipe_in(module):
                undo.callback(vars(module).update, forward=module.forward)
                observer = functools.partial(stats._see_experts, name, recipe)
                vars(module)["forward"] = functools.partial(module.forward, observer=observer)
        yield stats
