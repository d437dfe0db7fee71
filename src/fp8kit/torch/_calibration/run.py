"""`calibrate`, once its arguments are known to be good and transformers is there."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoint import CheckpointError, Finding, Summary
from fp8kit.checkpoint._planning import (
    Figure,
    Ladder,
    LayerPlan,
    Plan,
    Prepared,
    RoundToNearest,
    Store,
    fitted,
    instead_of_nearest,
    is_nearest,
)
from fp8kit.torch._calibration import findings, sensitivity, tokens
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._calibration.options import Options
from fp8kit.torch._calibration.rescaling import kept_factors
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._calibration.static_scales import with_input_scales
from fp8kit.torch._calibration.survey import stored_damage, survey
from fp8kit.torch._calibration.sweep import Sweep
from fp8kit.torch._calibration.trial import after_trial, require_work, takes_batches
from fp8kit.torch._model.build import ModelCodeError, memory_errors
from fp8kit.torch._model.divergence import compare
from fp8kit.torch._model.sampling import require_sampling
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress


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
    prepared = after_trial(prepared, original, trial, options)
    count = sum(map(torch.numel, text.fitted)) if text else count
    store, foreseen = _store_for(prepared, options, count)
    require_work(foreseen.plan, options)
    # An unfinished write is resumed only under the name of its producer.
    foreseen = foreseen.revised(instead_of_nearest(foreseen.plan, store))
    planned = store.rehearse(foreseen, overwrite)
    if dry_run:
        return _described(planned, foreseen, findings.of_options(foreseen, options, dry_run))

    with store.opened(foreseen, overwrite, scheduler):
        try:
            text = text or tokens.sampled(original, count, store, progress)
            batches = text.fitted
            if not takes_batches(original, trial):
                batches = tokens.one_by_one(batches)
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

    used = sum(map(torch.numel, text.fitted))
    warnings = [*findings.of_text(options, used, fallbacks)]
    warnings += findings.of_options(best, options, dry_run)
    warnings += [findings.no_gain(best, ours, plain)] if better == "plain" else []
    return dataclasses.replace(
        _described(summary, best, warnings),
        measure=measure,
        divergence=found[better].mean,
        plain_divergence=plain,
        tokens=used,
        held_out=text.held_out.tokens,
        fallbacks=fallbacks,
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


def _described(summary: Summary, prepared: Prepared, warnings: Iterable[Finding]) -> Calibration:
    """The summary of what was prepared, with its bits and with further warnings."""
    fields = vars(dataclasses.replace(summary, warnings=(*summary.warnings, *warnings)))
    return Calibration(**fields, bits=float(prepared.draft.bits))
