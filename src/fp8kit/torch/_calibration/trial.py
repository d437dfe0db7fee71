"""Quick trials, by which a calibration that cannot work is refused before its long part."""

from torch import Tensor

from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import (
    Plan,
    Prepared,
    RoundToNearest,
    is_nearest,
)
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._calibration.options import Options
from fp8kit.torch._calibration.rescaling import find_factors
from fp8kit.torch._calibration.static_scales import without_unreached_layers
from fp8kit.torch._model.build import ModelCodeError
from fp8kit.torch._model.divergence import compare
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Text


def after_trial(
    prepared: Prepared, original: SimulatedModel, trial: Tensor, options: Options
) -> Prepared:
    """Try each step on a few tokens.

    The plan then has all the tensors that the result will have, although not their values.
    """
    plan = prepared.plan
    if options.rescale and prepared.request.origin.stored:
        raise CheckpointError(
            f"{plan.source.path} is already quantized, and rescaling would round every layer "
            "again: drop `rescale`, or use the original model"
        )
    if options.static:
        prepared = without_unreached_layers(prepared, original, trial)
    if options.kv_cache:
        scales = dict.fromkeys(CacheWatch(original.under(original.plan)).names, 1.0)
        prepared = prepared.revised(prepared.plan.with_cache(scales), ["drop `kv_cache`"])
    plain = RoundToNearest("max")
    for layer in filter(is_nearest, prepared.plan.layers.values()):
        plain.settings(layer)  # which refuses a weight with NaN
    compare(original, {}, Text.of([trial]), "", _ignore)
    if options.rescale:
        find_factors(original, prepared.plan.layers, [trial], _ignore)
    return prepared


def require_work(plan: Plan, options: Options) -> None:
    """Raise if a quantized source would stay as it is, in spite of the options."""
    layers, start = plan.layers.values(), f"{plan.source.path} is already quantized, and"
    has_static = any(layer.inputs and layer.inputs.scale is not None for layer in layers)
    if options.static and not has_static and not any(map(is_nearest, layers)):
        raise CheckpointError(f"{start} its schemes have no static input scales: name a `scheme`")
    if not (options.static or options.kv_cache or any(map(is_nearest, layers))):
        remedy = "give a lower budget" if options.budget else "name another `scheme`"
        raise CheckpointError(
            f"{start} no layer would be rounded afresh: {remedy}, or calibrate the original model"
        )


def takes_batches(model: SimulatedModel, ids: Tensor) -> bool:
    """A decoder that classifies takes one sequence at a time, unless it has a padding token."""
    try:
        model.run(ids[:, :16].repeat(2, 1))
    except ModelCodeError:
        return False
    return True


def _ignore(stage: str, done: int, total: int) -> None:
    """Takes the progress of a trial."""
