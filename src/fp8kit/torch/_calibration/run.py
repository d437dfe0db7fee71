"""`calibrate`, once its arguments are known to be good and transformers is there."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError, Finding, Summary
from fp8kit.checkpoint._planning import (
    Budget,
    Figure,
    Ladder,
    LayerPlan,
    Plan,
    Prepared,
    RoundToNearest,
    Scales,
    Store,
    fitted,
    instead_of_nearest,
    is_nearest,
)
from fp8kit.torch._calibration import sensitivity, tokens
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._calibration.rescaling import find_factors, kept_factors
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._calibration.static_scales import with_input_scales, without_unreached_layers
from fp8kit.torch._calibration.survey import stored_damage, survey
from fp8kit.torch._calibration.sweep import Sweep
from fp8kit.torch._model.build import ModelCodeError, memory_errors
from fp8kit.torch._model.divergence import compare
from fp8kit.torch._model.sampling import require_sampling
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text


class Options(NamedTuple):
    """Options of calibration."""

    text: Path | None
    tokens: int | None
    scales: Scales | None
    static: bool
    kv_cache: bool
    budget: Budget | None
    rescale: bool
    device: torch.device


class _Result(NamedTuple):
    """A model that could be written, and the layers in it that got no more than a search."""

    prepared: Prepared
    fallbacks: dict[str, str]


@torch.no_grad()
@memory_errors()
def run(
    prepared: Prepared,
    options: Options,
    dry_run: bool,
    overwrite: bool,
    scheduler: str | None,
    progress: Progress,
) -> Calibration:
    """Calibrate into a store, measure that beside plain rounding, and write the better of them."""
    original = SimulatedModel(prepared.plan.original(), options.device)
    count = tokens.wanted(original, options.tokens)
    text = tokens.from_file(original, options.text, count) if options.text else None
    if not text:
        require_sampling(original)
    trial = text.fitted[-1][:1] if text else torch.arange(16)[None]
    prepared = _after_trial(prepared, original, trial, options)
    count = sum(map(torch.numel, text.fitted)) if text else count
    store, foreseen = _store_for(prepared, options, count)
    _require_work(foreseen.plan, options)
    planned = store.rehearse(foreseen, overwrite)
    if dry_run:
        return _described(planned, foreseen, options)

    with store.opened(foreseen, overwrite, scheduler):
        try:
            text = text or tokens.sampled(original, count, store, progress)
            batches = text.fitted
            if not _takes_batches(original, trial):
                batches = [window for batch in batches for window in batch.split(1)]
            results = _calibrated(prepared, original, batches, store, options, progress)
            models = {name: original.under(x.prepared.plan) for name, x in results.items()}
            measure, _, found = compare(original, models, text.held_out, "Measuring", progress)
        except CheckpointError as error:
            if not isinstance(error, ModelCodeError):  # a run that is resumed would meet it again
                store.remove()
            raise
        ours, plain = found["ours"].mean, found["plain"].mean
        better = "ours" if ours <= plain else "plain"
        best, fallbacks = results[better]
        # The work outlives a refusal here, as the user can clear the place and resume.
        writing = functools.partial(progress, "Writing")
        figure = Figure(measure, found[better].mean, plain, text.held_out.tokens, not options.text)
        summary = store.finish(best, overwrite, scheduler, writing, figure)

    warnings = [*summary.warnings, *map(_fallback, fallbacks.items())]
    used = sum(batch.numel() for batch in text.fitted)
    if options.text and options.tokens and used < 0.6 * options.tokens:
        cause = f"it has only {used:,} tokens to calibrate on, and `tokens` asks for more"
        warnings.append(Finding("short-text", options.text.name, cause, "Give more", "warning"))
    if better == "plain":
        cause = f"calibration gave {ours:.3g}, and plain rounding {plain:.3g}, on held-out tokens"
        remedy = "The weights are rounded plainly instead. More text, or more varied, may do better"
        warnings.append(Finding("no-gain", original.source.config_name, cause, remedy, "warning"))
    return dataclasses.replace(
        _described(dataclasses.replace(summary, warnings=tuple(warnings)), best, options, True),
        measure=measure,
        divergence=found[better].mean,
        plain_divergence=plain,
        tokens=used,
        held_out=text.held_out.tokens,
        fallbacks=fallbacks,
    )


def _after_trial(
    prepared: Prepared, original: SimulatedModel, trial: Tensor, options: Options
) -> Prepared:
    """Try each step on a few tokens, so that whatever cannot work is refused before the long part.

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
    for layer in filter(is_nearest, prepared.plan.layers.values()):
        RoundToNearest("max").settings(layer)  # which refuses a weight with NaN
    compare(original, {}, Text.of([trial]), "", _ignore)
    if options.rescale:
        find_factors(original, prepared.plan.layers, [trial], _ignore)
    return prepared


def _require_work(plan: Plan, options: Options) -> None:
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


def _store_for(prepared: Prepared, options: Options, count: int) -> tuple[Store, Prepared]:
    """The store of a run on `count` tokens, and the result as far as it can be foreseen."""
    foreseen = prepared.rescaled({}) if options.rescale else prepared
    ladder = foreseen.ladder() if options.budget else None
    plans = _plans(prepared, ladder)
    extra = sensitivity.stored_bytes(_to_round(plans), count)
    store = Store(prepared, options.text, options._replace(text=None), plans, extra)
    if ladder and options.budget:
        damage = stored_damage(store, ladder) or ladder.guessed_damage()
        foreseen = fitted(foreseen, ladder, damage, options.budget)
    return store, foreseen


def _calibrated(
    prepared: Prepared,
    original: SimulatedModel,
    batches: Sequence[Tensor],
    store: Store,
    options: Options,
    progress: Progress,
) -> dict[str, _Result]:
    """The calibrated model as "ours", and the same layout with plain rounding as "plain"."""
    layers = _to_round(_plans(prepared, prepared.ladder() if options.budget else None))
    if options.rescale:
        prepared = prepared.rescaled(kept_factors(original, layers, batches, store, progress))
    model = original.under(prepared.plan.original()).roughly()
    sensitivity.measure(model, layers, batches, store, progress)
    if options.budget:
        damage = stored_damage(store, ladder := prepared.ladder())
        damage = damage or survey(model, ladder, batches, store, options.scales, progress)
        prepared = fitted(prepared, ladder, damage, options.budget)

    watch = CacheWatch(model) if options.kv_cache else None
    sweep = Sweep(model, prepared.plan, store, options.scales, progress, "Calibrating")
    sweep.run(batches, store, sum(map(torch.numel, batches)))

    def with_scales(plan: Plan) -> Plan:
        plan = with_input_scales(plan, sweep.input_maxima) if options.static else plan
        return plan.with_cache(watch.scales()) if watch else plan

    # The producer's name tells an unfinished write from one with other static scales.
    nearest = RoundToNearest(options.scales, store.name)
    ours = prepared.revised(with_scales(instead_of_nearest(prepared.plan, store)))
    plain = prepared.revised(with_scales(instead_of_nearest(prepared.plan, nearest)))
    return {"ours": _Result(ours, sweep.fallbacks), "plain": _Result(plain, {})}


def _plans(prepared: Prepared, ladder: Ladder | None) -> list[Plan]:
    """Those whose layers are calibrated, if only to choose among them."""
    return [rung.plan for rung in ladder.rungs.values()] if ladder else [prepared.plan]


def _to_round(plans: Sequence[Plan]) -> dict[str, LayerPlan]:
    """Each layer that is rounded afresh, in its narrowest scheme."""
    return {name: x for plan in reversed(plans) for name, x in plan.layers.items() if is_nearest(x)}


def _takes_batches(model: SimulatedModel, ids: Tensor) -> bool:
    """A decoder that classifies takes one sequence at a time, unless it has a padding token."""
    try:
        model.run(ids[:, :16].repeat(2, 1))
    except ModelCodeError:
        return False
    return True


def _described(
    summary: Summary, prepared: Prepared, options: Options, is_measured: bool = False
) -> Calibration:
    """A summary with its size, and with the warnings that need no figure."""
    warnings, place = list(summary.warnings), prepared.plan.source.config_name

    def warn(code: str, cause: str, remedy: str) -> None:
        if code not in {each.code for each in warnings}:
            warnings.append(Finding(code, place, cause, remedy, "warning"))

    if is_measured and (note := prepared.draft.loader_note):
        own = "`fp8kit evaluate --weights-only` gives its own"
        warn("config-mended", note, f"The figures here are a server's, and {own}")
    if options.rescale:
        cause = "factors have moved between tensors, so adapters for the original model do not fit"
        warn("rescaled", cause, "Merge one with `adapter`, or train it on this result")
    if options.budget and not is_measured:
        cause = "a dry run measures no layer, so it shows only one of the mixes that fit"
        warn("mix-not-chosen", cause, "The real run gives more bits to the layers that need them")
    fields = vars(dataclasses.replace(summary, warnings=tuple(warnings)))
    return Calibration(**fields, bits=float(prepared.draft.bits))


def _fallback(entry: tuple[str, str]) -> Finding:
    cause = f"{entry[1]}, so it is rounded from its weights alone"
    remedy = "Its error is that of an uncalibrated layer"
    return Finding("not-calibrated", entry[0], cause, remedy, "warning")


def _ignore(stage: str, done: int, total: int) -> None:
    """Takes the progress of a trial."""
