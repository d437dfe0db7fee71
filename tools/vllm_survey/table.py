"""The lines of the table."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8kit.checkpoint._model.vllm import family_of

from vllm_survey import samples
from vllm_survey.forms import FORMS
from vllm_survey.probes import NotRehearsedError, Probes
from vllm_survey.rehearsal import Vllm

Row = tuple[str, str, dict[str, Any]]  # the architecture, its model type and its facts

# Layers for speculative decoding are in released files, but not in transformers' models, and so in
# no sample. This one was read in vLLM's source to be a plain Linear.
_WIDE_IN_DRAFTS = ("eh_proj",)
# Nor has any sample the names of Mistral's own format, which vLLM maps to those of Llama.
_FUSED_IN_MISTRAL = "wq+wk+wv"

# Common models that vLLM has no class for, and tries to run with that of transformers. These errors
# say that it cannot, whatever the model's size.
_FALLBACKS = {
    name.lower(): f"{name}Model"
    for name in ("Albert", "Dinov2", "DistilBert", "Electra", "Hubert", "ViT", "Wav2Vec2")
}
_UNFIT = "does not dispatch through", "not found in the forward method"


def rows_of(
    vllm: Vllm, architectures: Iterable[str], cache: Path, log: Callable[[str], None]
) -> Iterator[Row]:
    """The facts of each architecture that can be rehearsed."""
    for architecture in architectures:
        try:
            sample = samples.sample(architecture, cache)
        except Exception as error:  # a model's constructor may raise anything at a shrunk config
            log(f"{architecture} is left out: it has no tiny model ({error!r})")
            continue
        with vllm.architecture():
            try:
                facts = Probes(vllm, sample, lambda why: log(f"  {why}")).facts()
            except NotRehearsedError as error:
                log(f"{architecture} is left out: {error}")
                continue
        log(f"{architecture} is done")
        yield architecture, (sample.config or {})["model_type"], facts


def line_of(row: object) -> str:
    return json.dumps(row, separators=(",", ":"))


def common(vllm: Vllm, rows: list[Row]) -> dict[str, Any]:
    """The table's first line: what to expect of an architecture that it lacks."""
    fused: dict[str, Counter[str]] = defaultdict(Counter)
    scaled, wide = set(), set(_WIDE_IN_DRAFTS)
    for _, _, facts in rows:
        for stem, units in facts.get("scaled", {}).items():
            scaled.update(units.replace("+", " ").split())
            # Only beside scaled layers: a tower that is wide as a whole says nothing of names.
            wide.update(facts.get("wide", {}).get(stem, "").replace("+", " ").split() * bool(stem))
            for unit in units.split():
                members = [member.rpartition(".") for member in unit.split("+")]
                if len(members) > 1 and len({parent for parent, _, _ in members}) == 1:
                    for _, _, leaf in members:
                        fused[leaf]["+".join(leaf for _, _, leaf in members)] += 1
    usual = {leaf: groups.most_common(1)[0][0] for leaf, groups in fused.items()}
    agreed = {group for group in usual.values() if all(usual[m] == group for m in group.split("+"))}
    # A name such as "attention.dense" is wide in one model, and an ordinary layer's in the next.
    ordinary = {name.rpartition(".")[2] for name in scaled}
    return {
        "vllm": vllm.version,
        "families": " ".join(sorted(set(map(family_of, vllm.architectures)))),
        "refused": " ".join(sorted({*vllm.refused_model_types(), *_failed_fallbacks(vllm)})),
        "forms": [str(form) for form in FORMS],
        "fused": " ".join(sorted({*agreed, _FUSED_IN_MISTRAL})),
        "wide": " ".join(sorted(name for name in wide if name.rpartition(".")[2] not in ordinary)),
    }


def _failed_fallbacks(vllm: Vllm) -> Iterator[str]:
    with vllm.architecture():
        for model_type, architecture in _FALLBACKS.items():
            error = vllm.load({"model_type": model_type, "architectures": [architecture]}).error
            if any(reason in (error or "") for reason in _UNFIT):
                yield model_type
