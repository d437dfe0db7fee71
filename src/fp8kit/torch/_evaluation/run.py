"""`evaluate`, once its arguments are known to be good and transformers is there."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fp8kit._spec.format import Format
from fp8kit._spec.messages import and_more, as_flags, path_argument
from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._planning import (
    Draft,
    Location,
    PathLike,
    Plan,
    draft_of,
    expanded,
    load_original,
)
from fp8kit.torch._evaluation import layers, search, variants
from fp8kit.torch._evaluation.mixes import best_mixes
from fp8kit.torch._evaluation.results import Evaluation, SchemeCost
from fp8kit.torch._evaluation.variants import Variant
from fp8kit.torch._model.build import memory_errors
from fp8kit.torch._model.divergence import Divergence, compare
from fp8kit.torch._model.sampling import require_sampling, sample
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text, read, require_outputs

# Among ties, the first of these is recommended: more loaders and cards run it.
PREFERRED = ("channel", "block", "tensor", "mxfp8", "nvfp4", "mxfp4")
_FLOOR = "bfloat16"
_ENOUGH_OUTPUTS, _FEWEST_OUTPUTS, _SHORTEST_WINDOW = 32, 8, 16


@torch.inference_mode(False)
@memory_errors()
def run(
    location: Location,
    path: PathLike | None,
    pairs: Sequence[tuple[str, Format]],
    weights_only: bool,
    against: PathLike | None,
    max_kl: float | None,
    with_mixes: bool,
    tokens: int | None,
    window: int,
    progress: Progress,
) -> Evaluation:
    """`pairs` are the schemes and formats to compare."""
    source = load_original(location, "name its original, and pass this one as `against`")
    original = SimulatedModel(Plan(source).original())
    if path is None:
        require_sampling(original)
    text = None if path is None else _read(original, expanded(path), tokens, window)
    labelled = {_label(scheme, format): (scheme, format) for scheme, format in pairs}

    def planned(label: str, skip: Sequence[str] = ()) -> Variant:
        scheme, format = labelled[label]
        return variants.planned(original, draft_of(source, scheme, weights_only, skip), format)

    if against is None:
        found = {label: planned(label) for label in labelled}
    else:
        found = {"checkpoint": variants.stored(original, against, weights_only)}
    text = text or _sampled(original, tokens or 0, original.window(window), progress)

    floor = variants.in_bfloat16(original, next(text.batches()))
    mixes = best_mixes(source, original, weights_only, text, progress) if with_mixes else {}
    models = {name: variant.model for name, variant in (found | mixes).items()}
    models |= {_FLOOR: floor.model} if floor else {}
    measure, perplexity, divergences = compare(original, models, text, "Comparing", progress)
    cost_of_floor = _cost(floor, divergences.pop(_FLOOR)) if floor else None
    costs_of_mixes = {name: _cost(mix, divergences.pop(name)) for name, mix in mixes.items()}
    costs = _ranked({name: _cost(found[name], each) for name, each in divergences.items()})
    word = "KL" if measure == "KL" else "error"
    chosen, advice = _choose(costs, found, max_kl or math.inf, word)
    variant = found[chosen]
    if against is not None and (far := variants.far_from(original, variant.model)):
        advice += (
            f" Rounding does not explain the weights of {and_more(far)}: "
            "the checkpoint is damaged, rescaled, or made from another model."
        )
    if note := variant.departure:
        own = ", so --weights-only gives its own" if note.is_weights_only else ""
        advice += f" These are a server's figures: {note.cause}{own}."
    ranked = layers.rank(original, variant.model.plan, text, progress)

    skip: list[str] = []
    with_skip, draft = None, None if variant.obstacle else variant.draft
    if draft and max_kl is not None and not costs[chosen].kl <= max_kl:
        tried: dict[int, Draft | None] = {}

        def cost_without(skip: list[str]) -> SchemeCost:
            trial = planned(chosen, skip)
            tried[len(skip)], stage = trial.draft, f"Keeping {len(skip)} modules"
            comparison = compare(original, {chosen: trial.model}, text, stage, progress)
            return _cost(trial, comparison.divergences[chosen])

        units = {name: draft.unit_of(name) for name in ranked}
        result = search.shortest_skip(ranked, units, costs[chosen].kl, max_kl, cost_without)
        if result:
            skip, with_skip = result
            advice += f" With the skip list, its {word} was measured as {with_skip.kl:.3g}."
            advice += f" That would not load: {with_skip.obstacle}." * bool(with_skip.obstacle)
        else:
            advice += (
                f" No skip list that leaves a layer quantized brings its {word} to {max_kl:g}."
            )
        draft = tried[len(skip)] if with_skip and not with_skip.obstacle else None
    for each in (original, variant.model):  # their weights were read all along
        each.source.require_unchanged()

    return Evaluation(
        model=os.fspath(location.path),
        text=None if path is None else os.fspath(path),
        weights_only=weights_only,
        against=None if against is None else os.fspath(against),
        max_kl=max_kl,
        tokens=text.tokens,
        truncated=text.truncated,
        window=text.window,
        perplexity=perplexity,
        size=sum(tensor.nbytes for tensor in source.tensors.values()),
        schemes=costs,
        scheme=chosen,
        format=next(iter(variant.model.plan.layers.values())).scheme.format.name,
        layers=ranked,
        skip=tuple(skip),
        with_skip=with_skip,
        command=_command(location, draft, skip) if draft else None,
        advice=advice,
        floor=cost_of_floor,
        meaning=_meaning(chosen, with_skip or costs[chosen], cost_of_floor),
        measure=measure,
        mixes=costs_of_mixes,
    )


def _read(model: SimulatedModel, path: Path, tokens: int | None, window: int) -> Text:
    """A model with one output for each window needs many windows, so they may be shortened."""
    text = read(path, model, tokens, model.window(window))
    if model.has_one_output and text.windows < _ENOUGH_OUTPUTS:
        shorter = max(text.tokens // _ENOUGH_OUTPUTS, _SHORTEST_WINDOW)
        text = read(path, model, tokens, min(shorter, text.window))
        require_outputs(model, text, path, _FEWEST_OUTPUTS)
    return text


def _sampled(model: SimulatedModel, tokens: int, window: int, progress: Progress) -> Text:
    rows = sample(model, tokens, window, 0, progress)
    whole, rest = divmod(tokens, length := rows.shape[1])
    return Text.of([*rows[:whole].split(window // length), *[rows[whole:, :rest]] * bool(rest)])


def _cost(variant: Variant, found: Divergence) -> SchemeCost:
    return SchemeCost(
        kl=found.mean,
        kl_error=found.error,
        perplexity=found.perplexity,
        top1_agreement=found.top1_agreement,
        size=variant.size,
        obstacle=variant.obstacle,
    )


def _ranked(costs: Mapping[str, SchemeCost]) -> dict[str, SchemeCost]:
    """Best first, and each with its ties."""
    order = sorted(costs, key=lambda name: (math.isnan(costs[name].kl), costs[name].kl))

    def ties(name: str) -> tuple[str, ...]:
        a = costs[name]
        near = (n for n in order if abs(a.kl - costs[n].kl) <= a.kl_error + costs[n].kl_error)
        return tuple(other for other in near if other != name)

    return {name: dataclasses.replace(costs[name], ties=ties(name)) for name in order}


def _label(scheme: str, format: Format) -> str:
    return (
        scheme
        if format == scheme_of(scheme).format
        else f"{scheme}/{format.name.removeprefix('float8_')}"
    )


def _choose(
    costs: Mapping[str, SchemeCost], found: Mapping[str, Variant], limit: float, word: str
) -> tuple[str, str]:
    """The scheme to recommend, or else to describe, with the reason. `word` is the measure."""
    first = next(iter(costs))
    if found[first].draft is None:
        return first, "This measures an existing checkpoint, so there is no command to recommend."
    if not (usable := [name for name, cost in costs.items() if not cost.obstacle]):
        return first, f"None of these can be written. For {first}: {costs[first].obstacle}."
    tied = [name for name in usable if name in (usable[0], *costs[usable[0]].ties)]
    tied = [name for name in tied if costs[name].kl <= limit] or tied
    chosen = min(tied, key=PREFERRED.index)
    if len(costs) == 1:
        return chosen, f"Only {chosen} was measured."
    among = "" if len(usable) == len(costs) else " among those that can be written"
    if others := [name for name in tied if name != chosen]:
        lowest = f"ties with {' and '.join(others)} for the lowest {word}{among}"
        return chosen, f"{chosen} {lowest}, and is the most widely supported of them."
    return chosen, f"{chosen} has the lowest {word}{among}."


def _meaning(name: str, cost: SchemeCost, floor: SchemeCost | None) -> str:
    if not math.isfinite(cost.kl):
        return f"Under {name}, the model gives NaN or Inf."
    subject = "With this checkpoint" if name == "checkpoint" else f"Under {name}"

    def amount(each: SchemeCost) -> str:
        agreed = each.top1_agreement
        return f"{math.sqrt(each.kl):.2%}" if agreed is None else f"{1 - agreed:.1%}"

    if cost.top1_agreement is None:
        change = f"outputs change by {amount(cost)} (relative RMS)"
    else:
        change = f"first choice changes at {amount(cost)} of positions"
    if floor:
        change += f", against {amount(floor)} from merely running in bfloat16"
    if floor and floor.kl > 0 and cost.top1_agreement is not None:
        change += f", and its KL is {cost.kl / floor.kl:.3g} times bfloat16's"
    return f"{subject}, the model's {change}."


def _command(location: Location, draft: Draft, skip: Sequence[str]) -> str:
    model = os.fspath(location.path)
    name = Path(os.path.abspath(expanded(model))).name.removesuffix(".safetensors")  # noqa: PTH100
    paths = model, f"{name or 'model'}-fp8"
    flags = [
        as_flags(location.options | draft.form.options),
        *(as_flags({"skip": s}) for s in skip),
    ]
    return " ".join(["fp8kit quantize", *map(path_argument, paths), *flags])
