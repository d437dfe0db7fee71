"""`calibrate`, once its arguments are known to be good and transformers is there."""

import contextlib
import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import torch

from fp8kit._version import __version__
from fp8kit.checkpoint import CheckpointError, Finding, Summary
from fp8kit.checkpoint._files import usual_names
from fp8kit.checkpoint._writing.destination import OwnStore
from fp8kit.checkpoint._writing.lock import locked
from fp8kit.checkpoint._writing.nearest import Scales
from fp8kit.checkpoint._writing.quantization import Prepared
from fp8kit.torch._activations import Activations
from fp8kit.torch._calibration import tokens
from fp8kit.torch._calibration.cache_scales import CacheWatch
from fp8kit.torch._calibration.model import Model
from fp8kit.torch._calibration.results import Calibration
from fp8kit.torch._calibration.scoring import score
from fp8kit.torch._calibration.static_scales import input_scales, require_inputs
from fp8kit.torch._calibration.store import Calibrated, Store
from fp8kit.torch._calibration.sweep import Sweep
from fp8kit.torch._model.build import ModelCodeError, memory_errors
from fp8kit.torch._model.text import Progress


class Options(NamedTuple):
    """Those that `checkpoint.quantize` lacks, or that mean more here."""

    text: Path | None
    scales: Scales | None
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
    """Calibrate into a store, measure the gain, and have the writer copy from the store."""
    assignment, key = prepared.assignment, _key(prepared, options)
    model, store, name = (
        Model(assignment, options.device),
        Store(prepared.out, key),
        f"calibrated {key}",
    )
    if options.text is None and not model.is_decoder:
        raise CheckpointError(
            f"a {type(model.module).__name__} cannot sample text of its own: give it `text`"
        )
    watch = CacheWatch(model) if options.kv_cache else None

    def plan() -> Summary:
        """Whatever the writer would refuse, it refuses before the long part."""
        trial = prepared.with_cache_scales(dict.fromkeys(watch.names, 1.0)) if watch else prepared
        own = OwnStore(store.growth(assignment.layers.values()))
        return trial.write(
            Calibrated(name, store), dry_run=True, overwrite=overwrite, own_store=own
        )

    planned = plan()
    text = None if options.text is None else tokens.from_file(model, options.text)
    if dry_run:
        store.require_no_other(overwrite)
        return Calibration(**vars(planned))

    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(prepared.out))
        store.require_no_other(overwrite)
        plan()  # again, as another run may have ended since
        stack.enter_context(store.opened())
        try:
            if not (text or store.get("")):
                store.put("", tuple(tokens.sampled(model, progress)))
            text = text or tokens.Tokens(*store.get(""))
            if is_static := assignment.choice.activations == "static":
                require_inputs(model, text.fitted[0][:1])
            sweep = Sweep(model, store, options.scales, progress)
            sweep.run(text.fitted)
            inputs = input_scales(model, sweep.input_maxima) if is_static else {}
            cached = watch.scales() if watch else {}
            final = prepared.with_cache_scales(cached) if watch else prepared
            narrow = functools.partial(watch.rounding, cached) if watch else contextlib.nullcontext
            activations = {
                module: Activations.beside(layer.scheme, inputs.get(module))
                for module, layer in model.assigned.items()
                if assignment.choice.activations != "none"
            }
            variants = (lambda module: store.get(module)["weight"]), sweep.plain
            measure, (ours, plain) = score(
                model, text.held_out, variants, activations, narrow, progress
            )
        except CheckpointError as error:
            if not isinstance(error, ModelCodeError):  # a run that is resumed would meet it again
                store.remove()
            raise
        # The work outlives a refusal here, as the user can clear the place and resume.
        # The writer removes the store when the result is whole.
        summary = final.write(
            Calibrated(name, store, inputs),
            overwrite=overwrite,
            scheduler=scheduler,
            progress=lambda done, total: progress("Writing", done, total),
            own_store=OwnStore(),
        )

    warnings = [*summary.warnings, *map(_fallback, sweep.fallbacks.items())]
    if not ours < plain:
        cause = f"calibration gave {ours:.3g}, and plain rounding {plain:.3g}, on held-out tokens"
        remedy = "Give more text, or quantize without calibration"
        warnings.append(Finding("no-gain", model.source.config_name, cause, remedy, "warning"))
    return Calibration(
        **vars(dataclasses.replace(summary, warnings=tuple(warnings))),
        measure=measure,
        divergence=ours,
        plain_divergence=plain,
        tokens=sum(batch.numel() for batch in text.fitted),
        held_out=sum(batch.numel() for batch in text.held_out),
        fallbacks=sweep.fallbacks,
    )


def _fallback(entry: tuple[str, str]) -> Finding:
    cause = f"{entry[1]}, so it is rounded from its weights alone"
    remedy = "Its error is that of an uncalibrated layer"
    return Finding("not-calibrated", entry[0], cause, remedy, "warning")


def _key(prepared: Prepared, options: Options) -> str:
    """A digest of all that a run's codes and scales depend on."""
    assignment, source = prepared.assignment, prepared.assignment.source
    files = [(str(path.resolve()), stamp) for path, stamp in source.stamps.items()]
    # The tokenizer's files, and the settings that sampling starts from.
    beside = sorted(source.folder.iterdir()) if source.folder else []
    settings = {
        p.name: _digest(p) for p in beside if usual_names.is_setting(p.name) and p.is_file()
    }
    text = options.text and _digest(options.text)
    layers = list(assignment.layers)
    facts = __version__, files, settings, assignment.choice, layers, text, options[1:]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
