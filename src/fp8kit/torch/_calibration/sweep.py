"""One sweep through the model, which rounds each layer when the text reaches it.

Each batch goes through twice: in the original model, and in the model as it is quantized so far.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch import words_of
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit.checkpoint._planning import LayerPlan, Plan, Produced, RoundToNearest, Scales, Store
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
    ) -> None:
        """It reads every weight once, so that one with NaN is refused before the long part."""
        self._model, self._plan, self._store = original, plan.with_values(store), store
        self._linears, self._progress = callable_layers(original, plan), progress
        # By default, every weight that has more than one scale gets a search.
        searching, plain = RoundToNearest(scales or "search"), RoundToNearest("max")
        self._settings = {
            name: (searching if layer.scheme.block else plain).settings(layer)
            for name, layer in plan.layers.items()
        }
        self._pending = dict(plan.layers)
        self.input_maxima: dict[str, float] = {}
        self.fallbacks: dict[str, str] = {}

    def run(self, batches: Sequence[Tensor]) -> None:
        model, count = self._model, len(batches)
        sensitivity.measure(model, self._plan, batches, self._store, self._progress)
        # The first `count` passes are the original model's.
        passes = [functools.partial(model.run, batch) for batch in [*batches] * 2]
        order = {name: at for at, name in enumerate(self._linears)}
        self._report()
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
        weight = torch.from_numpy(layer.read()).to(device)
        self._round(name, weight, inputs, count)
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
        self._report()

    def _solve(
        self, layer: LayerPlan, weight: Tensor, inputs: Mapping[int, Tensor], count: int
    ) -> tuple[Produced, str]:
        """The layer's codes and scales, and the reason if it got no more than a search."""
        name, shared = layer.weight.name, dict(self._settings[layer.weight.name])
        scheme, found = shared.pop("scheme"), sensitivity.stored(self._store, name, weight.device)
        block = searched_block(scheme, weight.shape[1])
        statistics = _statistics(name, inputs, count, found and found.token_weights, block)
        usable = None if isinstance(statistics, str) else statistics
        scaled = round_weight(weight, scheme, shared, usable, found and found.rows)
        error, norm = (
            float(x.double().square().sum()) for x in (dequantize(scaled) - weight.cpu(), weight)
        )
        whole = None if scaled.tensor_scale is None else scaled.tensor_scale.numpy()
        raw = ScaledArray._unchecked(_raw(scaled.data), _raw(scaled.scale), layer.scheme, whole)
        fallback = statistics if isinstance(statistics, str) else ""
        return Produced(raw, squares=(error, norm)), fallback

    def _report(self) -> None:
        total = len(self._plan.layers)
        self._progress("Calibrating", total - len(self._pending), total)


def _statistics(
    name: str, inputs: Mapping[int, Tensor], count: int, token_weights: Tensor | None, block: int
) -> Statistics | str:
    if not inputs:
        return "the text never reaches it"
    rows = {number: x.reshape(-1, x.shape[-1]) for number, x in inputs.items()}
    originals = [x for number, x in rows.items() if number < count]
    current = [x for number, x in rows.items() if number >= count]
    # An expert gets other tokens in each model, so neither its inputs nor its gradients match up.
    if [*map(len, originals)] != [*map(len, current)] or any_expert(name) != name:
        return gather(current, None, None, block)
    fits = token_weights is not None and len(token_weights) == sum(map(len, current))
    return gather(current, originals, token_weights if fits else None, block)


def _raw(tensor: Tensor) -> Any:
    return words_of(tensor).contiguous().numpy().view(f"u{tensor.element_size()}")
