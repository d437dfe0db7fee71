"""One sweep through the model, which rounds each layer when the text reaches it.

Each batch goes through twice: in the original model, and in the model as it is quantized so far.
"""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch import words_of
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit.checkpoint._planning import (
    LayerPlan,
    Plan,
    Produced,
    RoundToNearest,
    Scales,
    Store,
    instead_of_nearest,
    is_nearest,
)
from fp8kit.torch._calibration import sensitivity
from fp8kit.torch._calibration.layers import any_expert, callable_layers, standing_in
from fp8kit.torch._calibration.lockstep import Lockstep
from fp8kit.torch._calibration.rounding import round_weight, searched_block
from fp8kit.torch._calibration.statistics import Statistics, gather
from fp8kit.torch._model import tensors
from fp8kit.torch._model.heap import release_free_memory
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress
from fp8kit.torch._threads import on_torch_threads


class Sweep:
    """Fills a store with a plan's layers. Those that are in it already are only run.

    Attributes:
        input_maxima: The largest magnitude that each weight's layer was given, in either model.
        fallbacks: Why a weight got no more than a search, for those that did not.
    """

    def __init__(
        self,
        original: SimulatedModel,
        plan: Plan,
        store: Store,
        scales: Scales | None,
        progress: Progress,
        stage: str,
    ) -> None:
        """Layers that the plan does not round to nearest are left as it has them."""
        self._model, self._plan, self._store = original, instead_of_nearest(plan, store), store
        self._linears = callable_layers(original, plan.layers)
        self._report = functools.partial(progress, stage)
        # By default, every weight that has more than one scale gets a search.
        searching, plain = RoundToNearest(scales or "search"), RoundToNearest("max")
        self._pending = {name: x for name, x in plan.layers.items() if is_nearest(x)}
        self._settings = {
            name: (searching if layer.scheme.block else plain).settings(layer)
            for name, layer in self._pending.items()
        }
        self.input_maxima: dict[str, float] = {}
        self.fallbacks: dict[str, str] = {}

    def run(
        self, batches: Sequence[Tensor], sensitivities: Store, tokens: int, in_turn: bool = True
    ) -> None:
        """Round all layers.

        Args:
            batches: The first of the text on which the `sensitivities` were measured.
            tokens: How many that text has.
            in_turn: Whether each layer follows quantized ones, and makes up for their errors.
        """
        model, count = self._model, len(batches)
        self._sensitivities, self._share = (
            sensitivities,
            Fraction(sum(map(torch.numel, batches)), tokens),
        )
        # The first `count` passes are the original model's.
        passes = [functools.partial(model.run, batch) for batch in [*batches] * (1 + in_turn)]
        order = {name: at for at, name in enumerate(self._linears)}
        self._report(0, len(self._settings))
        with standing_in(model, self._plan, (lockstep := Lockstep(passes)).call), lockstep:
            lockstep.start()
            while lockstep.waiting:
                # Passes part ways where they choose different experts.
                name = min(
                    (call.layer for call in lockstep.waiting.values()), key=order.__getitem__
                )
                waiting = sorted(lockstep.waiting.items())
                inputs = {number: call.input for number, call in waiting if call.layer == name}
                del waiting
                self._step(name, inputs, count, lockstep)
                release_free_memory()
        for name, layer in list(self._pending.items()):
            self._round(name, torch.from_numpy(layer.read()), {}, count)

    def _step(self, name: str, inputs: dict[int, Tensor], count: int, lockstep: Lockstep) -> None:
        """Give each waiting pass the output of this layer."""
        layer, module, device = self._plan.layers[name], self._linears[name], self._model.device
        if name in self._settings:
            self._round(name, weight := torch.from_numpy(layer.read()).to(device), inputs, count)
        else:
            weight = tensors.read(module.stored).float().to(device)
        ends = [torch.stack(x.aminmax()) for x in inputs.values() if x.numel()]
        seen = weight.new_full((1,), self.input_maxima.get(name, 0.0))
        self.input_maxima[name] = float(torch.cat([seen, *ends]).abs().max())
        weight, rounded = map(
            module.rescaled, (weight, dequantize(tensors.scaled(layer)).to(device))
        )
        for number in list(inputs):
            used = weight if number < count else rounded
            lockstep.answer(number, nn.functional.linear(inputs.pop(number), used, module.bias))

    @on_torch_threads
    def _round(self, name: str, weight: Tensor, inputs: Mapping[int, Tensor], count: int) -> None:
        layer = self._plan.layers[name]
        if (fallback := self._store.note_on(layer)) is None:
            made, fallback = self._solve(layer, weight, inputs, count)
            self._store.put_layer(layer, made, fallback)
        if fallback:
            self.fallbacks[name] = fallback
        self._pending.pop(name, None)
        self._report(len(self._settings) - len(self._pending), len(self._settings))

    def _solve(
        self, layer: LayerPlan, weight: Tensor, inputs: Mapping[int, Tensor], count: int
    ) -> tuple[Produced, str]:
        """The layer's codes and scales, and the reason if it got no more than a search."""
        name, shared = layer.weight.name, dict(self._settings[layer.weight.name])
        scheme = shared.pop("scheme")
        found = sensitivity.stored(self._sensitivities, name, weight.device)
        weights = found and found.token_weights[: int(len(found.token_weights) * self._share)]
        block = searched_block(scheme, weight.shape[1])
        statistics = _statistics(name, inputs, count, weights, block)
        usable = None if isinstance(statistics, str) else statistics
        scaled = round_weight(weight, scheme, shared, usable, found and found.rows)
        error, norm = (
            float(x.double().square().sum()) for x in (dequantize(scaled) - weight.cpu(), weight)
        )
        whole = None if scaled.tensor_scale is None else scaled.tensor_scale.numpy()
        raw = ScaledArray._unchecked(_raw(scaled.data), _raw(scaled.scale), layer.scheme, whole)
        fallback = statistics if isinstance(statistics, str) else ""
        return Produced(raw, squares=(error, norm)), fallback


def _statistics(
    name: str, inputs: Mapping[int, Tensor], count: int, token_weights: Tensor | None, block: int
) -> Statistics | str:
    if not inputs:
        return "the text never reaches it"
    rows = {number: x.reshape(-1, x.shape[-1]) for number, x in inputs.items()}
    originals = [x for number, x in rows.items() if number < count]
    current = [x for number, x in rows.items() if number >= count]
    if not current:
        current, originals = originals, []
    # An expert gets other tokens in each model, so neither its inputs nor its gradients match up.
    if (originals and [*map(len, originals)] != [*map(len, current)]) or any_expert(name) != name:
        return gather(current, None, None, block)
    fits = token_weights is not None and len(token_weights) == sum(map(len, current))
    return gather(current, originals or None, token_weights if fits else None, block)


def _raw(tensor: Tensor) -> Any:
    return words_of(tensor).contiguous().numpy().view(f"u{tensor.element_size()}")
