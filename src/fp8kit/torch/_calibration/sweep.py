"""One sweep through the model, which rounds each layer when the text reaches it.

Each batch goes through twice: in the original model, and in the model as it is quantized so far.
"""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit.checkpoint._writing.assignment import AssignedLayer
from fp8kit.checkpoint._writing.nearest import Scales, chosen_scheme, not_finite, shared_scales
from fp8kit.torch._calibration.lockstep import Lockstep
from fp8kit.torch._calibration.model import Model, is_expert
from fp8kit.torch._calibration.rounding import round_weight
from fp8kit.torch._calibration.statistics import Statistics, gather
from fp8kit.torch._calibration.store import Store
from fp8kit.torch._model.file_linear import linear
from fp8kit.torch._model.text import Progress
from fp8kit.torch._threads import on_torch_threads


class Sweep:
    """Fills a store. Layers that are in it already are only run.

    Attributes:
        input_maxima: The largest magnitude that each layer was given, in either model.
        fallbacks: Why a weight got no more than a search, for those that did not.
    """

    def __init__(
        self, model: Model, store: Store, scales: Scales | None, progress: Progress
    ) -> None:
        self._model, self._store, self._scales, self._progress = model, store, scales, progress
        self._pending = dict(model.assigned)
        self._largest = functools.cache(self._largest_weight)
        self._recent: tuple[list[weakref.ref[Tensor]], Statistics | str] = [], ""
        self.input_maxima: dict[str, float] = {}
        self.fallbacks: dict[str, str] = {}

    def run(self, batches: Sequence[Tensor]) -> None:
        model, count = self._model, len(batches)
        # The first `count` passes are the original model's.
        passes = [functools.partial(model.run_without_output, batch) for batch in [*batches] * 2]
        order = {name: at for at, name in enumerate(model.layers)}
        self._report()
        with Lockstep(passes) as lockstep, model.calling(lockstep.call):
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
        for name in list(self._pending):
            self._rounded(name, model.original(name), {}, count)

    def plain(self, name: str) -> ScaledArray:
        """A weight by plain rounding."""
        layer = self._model.assigned[name]
        shared = shared_scales(layer, layer.scheme, self._largest)
        return quantize(self._model.original(name), layer.scheme, **shared)

    def _step(self, name: str, inputs: dict[int, Tensor], count: int, lockstep: Lockstep) -> None:
        """Give each waiting pass the output of this layer."""
        model = self._model
        weight, bias = model.original(name).to(model.device), model.layers[name].bias
        rounded = dequantize(self._rounded(name, weight, inputs, count)).to(model.device)
        ends = [torch.stack(x.aminmax()) for x in inputs.values() if x.numel()]
        seen = weight.new_full((1,), self.input_maxima.get(name, 0.0))
        self.input_maxima[name] = float(torch.cat([seen, *ends]).abs().max())
        for number in list(inputs):
            lockstep.answer(
                number, linear(inputs.pop(number), weight if number < count else rounded, bias)
            )

    @on_torch_threads
    def _rounded(
        self, name: str, weight: Tensor, inputs: Mapping[int, Tensor], count: int
    ) -> ScaledArray:
        layer = self._model.assigned[name]
        if (found := self._store.get(name)) is None:
            self._largest(name)
            found = self._solve(layer, weight, self._statistics(name, inputs, count))
            self._store.put(name, found)
        if found["fallback"]:
            self.fallbacks[layer.weight.name] = found["fallback"]
        self._pending.pop(name, None)
        self._report()
        scaled: ScaledArray = found["weight"]
        return scaled

    def _solve(
        self, layer: AssignedLayer, weight: Tensor, statistics: Statistics | str
    ) -> dict[str, Any]:
        scales = self._scales or ("search" if layer.scheme.block else "max")
        scheme = chosen_scheme(layer.scheme, scales)
        usable = None if isinstance(statistics, str) else statistics
        scaled = round_weight(weight, scheme, shared_scales(layer, scheme, self._largest), usable)
        error = dequantize(scaled) - weight.cpu()
        squares = tuple(float(x.double().square().sum()) for x in (error, weight))
        return {"weight": scaled, "squares": squares, "fallback": None if usable else statistics}

    def _statistics(self, name: str, inputs: Mapping[int, Tensor], count: int) -> Statistics | str:
        """Layers with one input, such as the query, key and value, share theirs."""
        if not inputs:
            return "the text never reaches it"
        if [id(earlier()) for earlier in self._recent[0]] != list(map(id, inputs.values())):
            rows = {number: x.reshape(-1, x.shape[-1]) for number, x in inputs.items()}
            originals = [x for number, x in rows.items() if number < count]
            current = [x for number, x in rows.items() if number >= count]
            # An expert gets other tokens in each model, so its inputs cannot be compared.
            paired = [*map(len, originals)] == [*map(len, current)] and not is_expert(name)
            self._recent = [], ""  # frees the last ones first
            statistics = gather(current, originals if paired else None)
            self._recent = [*map(weakref.ref, inputs.values())], statistics
        return self._recent[1]

    def _largest_weight(self, name: str) -> float:
        if not math.isfinite(amax := float(self._model.original(name).abs().max())):
            raise not_finite(self._model.assigned[name].weight)
        return amax

    def _report(self) -> None:
        total = len(self._model.assigned)
        self._progress("Calibrating", total - len(self._pending), total)
