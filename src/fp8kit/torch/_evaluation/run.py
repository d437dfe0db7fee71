"""`evaluate`, once its arguments are known to be good and transformers is there."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fp8kit._spec.format import Format
from fp8kit._spec.messages import and_more, as_flags, path_argument
from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._files import Location, PathLike, Source, expanded, load
from fp8kit.checkpoint._writing.assignment import FORMAT, Choice, load_original
from fp8kit.torch._evaluation import divergence, layers, search, variants
from fp8kit.torch._evaluation.results import Evaluation, SchemeCost
from fp8kit.torch._evaluation.variants import Original, Variant
from fp8kit.torch._model.build import build, explained
from fp8kit.torch._model.text import Progress, read, sample

# Among ties, the first of these is recommended: more loaders and cards run it.
PREFERRED = ("channel", "block", "tensor", "mxfp8", "nvfp4", "mxfp4")


@torch.inference_mode(False)
def run(
    location: Location,
    path: PathLike | None,
    pairs: Sequence[tuple[str, Format]],
    weights_only: bool,
    against: PathLike | None,
    max_kl: float | None,
    tokens: int | None,
    window: int,
    progress: Progress,
) -> Evaluation:
    """`pairs` are the schemes and formats to compare."""
    source = load_original(location, "name its original, and pass this one as `against`")
    original = Original(source, *_language_model(source, False))
    window = min(
        window, source.count("max_position_embeddings", "n_positions", "max_seq_len") or window
    )
    text, vocabulary = None, len(original.model.get_input_embeddings().weight)
    if path is not None:
        text = read(expanded(path), source.folder or source.path, vocabulary, tokens, window)

    if against is None:
        labelled = {_label(scheme, format): (scheme, format) for scheme, format in pairs}
        found = {k: variants.planned(original, *pair, weights_only) for k, pair in labelled.items()}
    else:
        other = load(against)
        found = {
            "checkpoint": variants.stored(
                original, other, *_language_model(other, not weights_only)
            )
        }
    text = text or sample(original.model, tokens or 0, window, progress)
    perplexity, costs = divergence.measure(original, found, text, "Comparing", progress)
    floor = {"bfloat16": variants.in_bfloat16(source)}
    (cost_of_floor,) = divergence.measure(original, floor, text, "Running bfloat16", progress)[
        1
    ].values()
    chosen, advice = _choose(costs, found, max_kl or math.inf)
    variant = found[chosen]
    if against is not None and (far := variants.far_from(original, variant.rules)):
        advice += (
            f" Rounding does not explain the weights of {and_more(far)}: "
            "the checkpoint is damaged, rescaled, or made from another model."
        )
    ranked = layers.rank(original, variant.rules, text, progress)

    skip: list[str] = []
    with_skip, writable = None, variant.choice is not None and not variant.obstacle
    if writable and max_kl is not None and not costs[chosen].kl <= max_kl:
        tried: dict[int, Variant] = {}

        def measure(skip: list[str]) -> SchemeCost:
            trial = tried[len(skip)] = variants.planned(
                original, chosen, FORMAT, weights_only, skip
            )
            stage = f"Keeping {len(skip)} modules"
            return divergence.measure(original, {chosen: trial}, text, stage, progress)[1][chosen]

        if result := search.shortest_skip(ranked, variant.units, costs[chosen].kl, max_kl, measure):
            skip, with_skip = result
            variant = tried[len(skip)]
            advice += f" With the skip list, its KL was measured as {with_skip.kl:.3g}."
            advice += f" That cannot be written: {variant.obstacle}." * bool(variant.obstacle)
        else:
            advice += f" No skip list that leaves a layer in FP8 brings its KL to {max_kl:g}."
        writable = bool(skip) and not variant.obstacle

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
        format=next(iter(variant.rules.values())).weights().scheme.format.name,
        layers=ranked,
        skip=tuple(skip),
        with_skip=with_skip,
        command=_command(location, variant.choice, skip) if writable and variant.choice else None,
        advice=advice,
        floor=cost_of_floor,
        meaning=_meaning(chosen, with_skip or costs[chosen], cost_of_floor),
    )


def _language_model(source: Source, activations: bool) -> tuple[Any, dict[str, Any]]:
    with explained(source):
        model, found = build(source, torch.float32, activations)
        is_known = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        is_causal = is_known and (activations or _is_causal(model))  # a batch may share a scale
    source.require_unchanged()
    if not is_causal:
        raise ValueError(f"{source.path} is a {type(model).__name__}, not a causal language model")
    return model.requires_grad_(False), found


@torch.no_grad()
def _is_causal(model: Any) -> bool:
    """Encoders such as BERT have such a class too, and look ahead unless they are told not to."""
    first, second = model(input_ids=torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits[:, 0]
    return not (first - second).norm() > 1e-4 * first.norm()


def _label(scheme: str, format: Format) -> str:
    return (
        scheme
        if format == scheme_of(scheme).format
        else f"{scheme}/{format.name.removeprefix('float8_')}"
    )


def _choose(
    costs: Mapping[str, SchemeCost], found: Mapping[str, Variant], limit: float
) -> tuple[str, str]:
    """The scheme to recommend, or else to describe, with the reason."""
    first = next(iter(costs))
    if found[first].choice is None:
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
        lowest = f"ties with {' and '.join(others)} for the lowest KL{among}"
        return chosen, f"{chosen} {lowest}, and is the most widely supported of them."
    return chosen, f"{chosen} has the lowest KL{among}."


def _meaning(name: str, cost: SchemeCost, floor: SchemeCost) -> str:
    if not math.isfinite(cost.kl):
        return f"Under {name}, the model gives NaN or Inf."
    subject = "With this checkpoint" if name == "checkpoint" else f"Under {name}"
    ratio = f", and its KL is {cost.kl / floor.kl:.3g} times bfloat16's" if floor.kl > 0 else ""
    return (
        f"{subject}, the model's first choice of token changes at {1 - cost.top1_agreement:.1%} of "
        f"positions, against {1 - floor.top1_agreement:.1%} from merely running in bfloat16{ratio}."
    )


def _command(location: Location, choice: Choice, skip: Sequence[str]) -> str:
    model = os.fspath(location.path)
    name = Path(os.path.abspath(expanded(model))).name.removesuffix(".safetensors")  # noqa: PTH100
    paths = model, f"{name or 'model'}-fp8"
    flags = [as_flags(location.options | choice.options), *(as_flags({"skip": s}) for s in skip)]
    return " ".join(["fp8kit quantize", *map(path_argument, paths), *flags])
