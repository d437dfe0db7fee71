"""One sweep through the model, which rounds each layer when the text reaches it.

Each batch goes through twice: in the original model, and in the model as it is quantized so far.
"""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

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
from fp8kit.torch._calibration.layers import callable_layers, is_expert, standing_in
from fp8kit.torch._calibration.lockstep import Call, Lockstep
from fp8kit.torch._calibration.rounding import round_weight, searched_block
from fp8kit.torch._calibration.statistics import Originals, Statistics, gather
from fp8kit.torch._calibration.stream import Stream
from fp8kit.torch._model import tensors
from fp8kit.torch._model.heap import release_free_memory
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress
from fp8kit.torch._threads import on_torch_threads

_TRIAL = 16  # tokens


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
        model, self._count, self._sensitivities = self._model, len(batches), sensitivities
        self._share = Fraction(sum(map(torch.numel, batches)), tokens)
        # The first `_count` passes are the original model's.
        passes = [functools.partial(model.run, batch) for batch in [*batches] * (1 + in_turn)]
        lockstep, stream = Lockstep(passes), Stream(model, self._linears)
        order = {name: at for at, name in enumerate(self._linears)}

        def wait(name: str, x: Tensor) -> Tensor:
            return lockstep.call(Call(name, x, stream.before(name)))

        self._report(0, len(self._settings))
        with (
            stream.followed(batches[0][:1, :_TRIAL]),
            standing_in(model, self._plan, wait),
            lockstep,
        ):
            lockstep.start()
            while lockstep.waiting:
                # Passes part ways where they choose different experts.
                name = min((x.layer for x in lockstep.waiting.values()), key=order.__getitem__)
                calls = {n: x for n, x in sorted(lockstep.waiting.items()) if x.layer == name}
                self._step(name, calls, lockstep)
                release_free_memory()
        for name, layer in list(self._pending.items()):
            self._round(name, torch.from_numpy(layer.read()), {})

    def _step(self, name: str, calls: dict[int, Call], lockstep: Lockstep) -> None:
        """Give each waiting pass the output of this layer."""
        layer, module, device = self._plan.layers[name], self._linears[name], self._model.device
        if name in self._settings:
            self._round(name, weight := torch.from_numpy(layer.read()).to(device), calls)
        else:
            weight = tensors.read(module.stored).float().to(device)
        ends = [torch.stack(x.input.aminmax()) for x in calls.values() if x.input.numel()]
        seen = weight.new_full((1,), self.input_maxima.get(name, 0.0))
        self.input_maxima[name] = float(torch.cat([seen, *ends]).abs().max())
        weight, rounded = map(
            module.rescaled, (weight, dequantize(tensors.scaled(layer)).to(device))
        )
        weight, rounded = weight.to(kind := module.product_type), rounded.to(kind)
        for number in list(calls):
            used = weight if number < self._count else rounded
            y = (calls.pop(number).input.to(kind) @ used.T).float()
            lockstep.answer(number, y if module.bias is None else y.add_(module.bias))

    @on_torch_threads
    def _round(self, name: str, weight: Tensor, calls: Mapping[int, Call]) -> None:
        layer = self._plan.layers[name]
        if (fallback := self._store.note_on(layer)) is None:
            made, fallback = self._solve(layer, weight, calls)
            self._store.put_layer(layer, made, fallback)
        if fallback:
            self.fallbacks[name] = fallback
        self._pending.pop(name, None)
        self._report(len(self._settings) - len(self._pending), len(self._settings))

    def _solve(
        self, layer: LayerPlan, weight: Tensor, calls: Mapping[int, Call]
    ) -> tuple[Produced, str]:
        """The layer's codes and scales, and the reason if it got no more than a search."""
        name, shared = layer.weight.name, dict(self._settings[layer.weight.name])
        scheme = shared.pop("scheme")
        found = sensitivity.stored(self._sensitivities, name, weight.device)
        weights = found and found.token_weights[: int(len(found.token_weights) * self._share)]
        block = searched_block(scheme, weight.shape[1])
        statistics = _statistics(weight, calls, self._count, weights, block)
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
    weight: Tensor, calls: Mapping[int, Call], count: int, token_weights: Tensor | None, block: int
) -> Statistics | str:
    """The calls of the first `count` passes are from the original model."""
    if not calls:
        return "the text never reaches it"
    original = [call for number, call in calls.items() if number < count]
    current = [call for number, call in calls.items() if number >= count]
    inputs = [_by_token(call.input) for call in current or original]
    # An expert gets other tokens in each model, so neither its inputs nor its gradients match up.
    if is_expert((current or original)[0].layer):
        return gather(inputs, None, None, block)
    if token_weights is not None and len(token_weights) != sum(map(len, inputs)):
        token_weights = None
    if [call.input.shape for call in original] != [call.input.shape for call in current]:
        return gather(inputs, None, token_weights, block)
    streams = [
        (_by_token(a.stream), _by_token(b.stream))
        for a, b, x in zip(original, current, inputs, strict=True)
        if a.stream is not None and b.stream is not None and len(_by_token(a.stream)) == len(x)
    ]
    wanted = [_by_token(call.input) for call in original]
    originals = Originals(weight, wanted, streams if len(streams) == len(inputs) else ())
    return gather(inputs, originals, token_weights, block)


def _by_token(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _raw(tensor: Tensor) -> Any:
    return words_of(tensor).contiguous().numpy().view(f"u{tensor.element_size()}")
