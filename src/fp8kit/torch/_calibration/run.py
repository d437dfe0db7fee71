"""`calibrate`, once its arguments are known to be good and transformers is there."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import torch

from fp8kit.checkpoint import CheckpointError, Finding
from fp8kit.checkpoint._planning import Figure, Prepared, RoundToNearest, Scales, Store
from fp8kit.torch._calibration import sensitivity, tokens
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._calibration.static_scales import with_input_scales, without_unreached_layers
from fp8kit.torch._calibration.sweep import Sweep
from fp8kit.torch._model.build import ModelCodeError, memory_errors
from fp8kit.torch._model.divergence import compare
from fp8kit.torch._model.sampling import require_sampling
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text


class Options(NamedTuple):
    """Options of calibration."""

    text: Path | None
    scales: Scales | None
    static: bool
    kv_cache: bool
    device: torch.device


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
    """Calibrate into a store, measure that beside plain rounding, and write the better of them.

    Whatever can be refused without calibrating is refused first.
    """
    original = SimulatedModel(prepared.plan.original(), options.device)
    text = tokens.from_file(original, options.text) if options.text else None
    if not text:
        require_sampling(original)
    trial = text.fitted[-1][:1] if text else torch.arange(16)[None]
    if options.static:
        prepared = without_unreached_layers(prepared, original, trial)
    count = sum(map(torch.numel, text.fitted)) if text else tokens.SAMPLED
    store = Store(
        prepared, options.text, options[1:], sensitivity.stored_bytes(prepared.plan, count)
    )
    plan = prepared.plan.with_values(store)
    if watch := CacheWatch(original) if options.kv_cache else None:
        plan = plan.with_cache(dict.fromkeys(watch.names, 1.0))
    prepared = prepared.revised(plan, ["drop `kv_cache`"])
    planned = store.rehearse(prepared, overwrite)
    sweep = Sweep(original, plan, store, options.scales, progress)
    # A copy takes the trial, so that it does not count toward the cache's scales.
    compare(spare := original.under(original.plan), {}, Text.of([trial]), "", lambda *_: None)
    takes_batches = _takes_batches(spare, trial)
    if dry_run:
        return Calibration(**vars(planned))

    with store.opened(prepared, overwrite, scheduler):
        try:
            text = text or tokens.sampled(original, store, progress)
            sweep.run(
                text.fitted if takes_batches else [x for b in text.fitted for x in b.split(1)]
            )
            plan = with_input_scales(plan, sweep.input_maxima) if options.static else plan
            plan = plan.with_cache(watch.scales()) if watch else plan
            # The producer's name tells an unfinished write from one with other static scales.
            plans = {
                "ours": plan,
                "plain": plan.with_values(RoundToNearest(options.scales, store.name)),
            }
            models = {name: original.under(each) for name, each in plans.items()}
            measure, _, found = compare(original, models, text.held_out, "Measuring", progress)
        except CheckpointError as error:
            if not isinstance(error, ModelCodeError):  # a run that is resumed would meet it again
                store.remove()
            raise
        ours, plain = found["ours"].mean, found["plain"].mean
        better = "ours" if ours < plain else "plain"
        # The work outlives a refusal here, as the user can clear the place and resume.
        writing = functools.partial(progress, "Writing")
        figure = Figure(measure, found[better].mean, plain, text.held_out.tokens, not options.text)
        best = prepared.revised(plans[better])
        summary = store.finish(best, overwrite, scheduler, writing, figure)

    fallbacks = sweep.fallbacks if better == "ours" else {}
    warnings = [*summary.warnings, *map(_fallback, fallbacks.items())]
    if (note := prepared.draft.loader_note) and "config-mended" not in {w.code for w in warnings}:
        remedy = (
            "The figures here are a server's, and `fp8kit evaluate --weights-only` gives its own"
        )
        warnings.append(Finding("config-mended", plan.source.config_name, note, remedy, "warning"))
    if better == "plain":
        cause = f"calibration gave {ours:.3g}, and plain rounding {plain:.3g}, on held-out tokens"
        remedy = "The weights are rounded plainly instead. More text, or more varied, may do better"
        warnings.append(Finding("no-gain", plan.source.config_name, cause, remedy, "warning"))
    return Calibration(
        **vars(dataclasses.replace(summary, warnings=tuple(warnings))),
        measure=measure,
        divergence=found[better].mean,
        plain_divergence=plain,
        tokens=sum(batch.numel() for batch in text.fitted),
        held_out=text.held_out.tokens,
        fallbacks=fallbacks,
    )


def _takes_batches(model: SimulatedModel, ids: torch.Tensor) -> bool:
    """A decoder that classifies takes one sequence at a time, unless it has a padding token."""
    try:
        model.run(ids[:, :16].repeat(2, 1))
    except ModelCodeError:
        return False
    return True


def _fallback(entry: tuple[str, str]) -> Finding:
    cause = f"{entry[1]}, so it is rounded from its weights alone"
    remedy = "Its error is that of an uncalibrated layer"
    return Finding("not-calibrated", entry[0], cause, remedy, "warning")
