"""The gate that every result passes: what `check` would fail is mended, or else refused."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fp8kit.checkpoint._checks import completeness, headers
from fp8kit.checkpoint._checks.loaders import transformers
from fp8kit.checkpoint._checks.loaders.registry import LOADERS
from fp8kit.checkpoint._checks.loaders.transformers_hook import OF_ACTIVATIONS
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint, parse
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._model.architecture import consult_transformers
from fp8kit.checkpoint._model.dtype import loaded_dtype, stated_dtype, with_dtype
from fp8kit.checkpoint._results import (
    UNVERIFIED,
    CheckpointError,
    Finding,
    Verdict,
    faults_in,
    merged,
    statement,
    verdict_of,
)

Config = dict[str, Any]

# Faults that lie in the source, so that no option avoids them. Their own remedies hold.
_OF_THE_SOURCE = (
    *("missing-tensor", "missing-weight", "size-mismatch", "unused-tensor"),
    *("diffusers-names", "dtype-setting"),
    *("zero-scale", "negative-scale", "nonfinite-scale"),
)


class Review(NamedTuple):
    """What `check` would find in a result.

    Attributes:
        config: The result's config.json, with any mends.
        own: The findings that hold in the model's own library, which is the dialect's main loader.
        elsewhere: Those that hold only in other loaders, such as vLLM.
        verdicts: Each loader's verdict, as far as headers show it.
        mend: What the user should know of the mend, if there is one and it changes anything else.
    """

    config: Config | None
    own: list[Finding]
    elsewhere: list[Finding]
    verdicts: dict[str, Verdict]
    mend: Finding | None = None

    @property
    def faults(self) -> list[Finding]:
        """The reasons to refuse it."""
        return faults_in(self.own)

    @property
    def loads_everywhere(self) -> bool:
        return not faults_in(self.findings)

    @property
    def findings(self) -> list[Finding]:
        return self.own + self.elsewhere

    @property
    def form_fails_elsewhere(self) -> bool:
        """Whether another loader has this model, and does not load it in this form."""
        return any(fault.code != "unsupported-model" for fault in faults_in(self.elsewhere))

    def warnings(self, ways_out: Iterable[str]) -> list[Finding]:
        """What to say of a result that is written. `ways_out` lead to ones that load everywhere."""
        found = [*self.own, *([self.mend] if self.mend else [])]
        if not self.form_fails_elsewhere or self.faults:
            return found + self.elsewhere
        # A loader's own remedy may be a form that the model's library does not load.
        offers = ", or ".join(ways_out)
        remedy = f"To load it there too, {offers}" if offers else "No form loads in both loaders"
        return found + [dataclasses.replace(each, remedy=remedy) for each in self.elsewhere]


def inspect_source(parsed: ParsedCheckpoint, rehearse: bool = False) -> None:
    """Learn as much of a source's architecture as `check` would, before anything is planned."""
    if not diffusers.is_its_model(parsed.source):
        consult_transformers(parsed.source, rehearse, completeness.is_suspect(parsed))
    elif rehearse:
        diffusers.consult(parsed.source)


def review(
    source: Source, tensors: Iterable[FileTensor], config: Config | None, writer: Writer | None
) -> Review:
    """Check what is to be made of `source`, and mend its config where that does better.

    `writer` is None for a plain result, and `config` for one that is a single file.
    """
    named = {tensor.name: tensor for tensor in tensors}
    if config and source.model_type and not stated_dtype(config):
        # transformers would go by the first wide tensor, which may now be a scale.
        config = with_dtype(config, loaded_dtype(source, source.tensors))
    best = _checked(source, named, config)
    for mended, note in _mends(config, writer, named) if config and writer else ():
        if _needs_mending(best, named):
            best = min(best, _checked(source, named, mended)._replace(mend=note), key=_badness)
    return best


def _needs_mending(found: Review, names: Iterable[str]) -> bool:
    """Whether the main loader has a finding that is worth a mend."""
    codes = {finding.code for finding in found.own if finding.loader}
    if codes == {"rounded-scale"}:  # that is too slight a reason to lose the activations' scales
        return not any(name.endswith(OF_ACTIVATIONS) for name in names)
    return bool(codes)


def _mends(
    config: Config, writer: Writer, names: Iterable[str]
) -> Iterator[tuple[Config, Finding | None]]:
    """Configs with the same weights that may suit transformers, each with its side effect."""
    if not writer.widening:
        return

    def note(cause: str, remedy: str) -> Finding:
        return Finding("config-mended", "config.json", cause, remedy, "warning")

    unused = note(
        "transformers must widen this model as it loads, and then leaves activations and the "
        "cache wide",
        "Servers still use their scales, as does fp8kit.torch.load with activations=True",
    )
    settings = {**config["quantization_config"], **writer.widening}
    has_scales = any(name.endswith(OF_ACTIVATIONS) for name in names)
    yield config | {"quantization_config": settings}, unused if has_scales else None
    cause = "transformers runs this model in this scheme only in bfloat16, so that is declared"
    yield with_dtype(config, "bfloat16"), note(cause, "Load it in that type")


def _badness(found: Review) -> tuple[int, int]:
    return len({fault.code for fault in found.faults}), len({each.code for each in found.own})


def _checked(source: Source, tensors: dict[str, FileTensor], config: Config | None) -> Review:
    result = dataclasses.replace(source, tensors=tensors, config=config, shards={}, folder=None)
    parsed = parse(result)
    loaders = [LOADERS[name] for name in parsed.loaders]
    if not loaders and result.model_type and not result.in_mistrals_form:
        loaders = [transformers.LOADER]
    others = {loader.name for loader in loaders[1:]}
    findings = headers.review(parsed, loaders)
    elsewhere = [f for f in findings if f.loader in others and f.code != UNVERIFIED]
    verdicts = {loader.name: verdict_of(loader.name, findings) for loader in loaders}
    return Review(config, [f for f in findings if f.loader not in others], elsewhere, verdicts)


def lie_in_the_source(faults: Iterable[Finding]) -> list[Finding]:
    """The faults that any result of this source would have."""
    return [fault for fault in faults if fault.code in _OF_THE_SOURCE]


def refusal(faults: Sequence[Finding], ways_out: Iterable[str]) -> CheckpointError:
    """The error for a result that would not run. Each way out must have been planned, and pass."""
    if own := merged(lie_in_the_source(faults)):
        lines = [f"{statement(fault)} {fault.remedy}." for fault in own]
    else:
        lines = [*map(statement, merged(faults)), advice(ways_out)]
    lines.append("With `force=True`, it is written all the same.")
    return CheckpointError("the result would not load correctly:\n  " + "\n  ".join(lines))


def advice(ways_out: Iterable[str]) -> str:
    """A sentence that offers each of these phrases."""
    offers = ", or ".join(ways_out)
    return f"Instead, {offers}." if offers else "No other options avoid this, so keep it as it is."
