"""A whole quantization with any producer: options, the choice of dialect, refusals, the run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._checks.headers import refusable
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations
from fp8kit.checkpoint._dialects.declaration import SchemeName as SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, writers
from fp8kit.checkpoint._dialects.registry import Dialect as Dialect
from fp8kit.checkpoint._files import Location, PathLike, Source
from fp8kit.checkpoint._results import (
    UNVERIFIED,
    CheckpointError,
    Finding,
    Summary,
    faults_in,
    refusal,
)
from fp8kit.checkpoint._writing.assignment import (
    Assignment,
    Choice,
    Wishes,
    assign,
    folder_choices,
    load_original,
)
from fp8kit.checkpoint._writing.destination import OwnStore
from fp8kit.checkpoint._writing.plan import is_one_file, out_path, plan_quantization, require_fit
from fp8kit.checkpoint._writing.producer import Producer
from fp8kit.checkpoint._writing.run import Progress, run


class Prepared(NamedTuple):
    """A quantization that has passed its checks, and lacks only a producer."""

    assignment: Assignment
    findings: list[Finding]
    out: Path

    def write(
        self,
        producer: Producer,
        *,
        dry_run: bool = False,
        overwrite: bool = False,
        scheduler: str | None = None,
        progress: Progress | None = None,
        own_store: OwnStore | None = None,
    ) -> Summary:
        """Under static activations, the producer gives the input scales too."""
        return run(
            plan_quantization(self.assignment, producer, self.out),
            self.findings,
            dry_run=dry_run,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
            own_store=own_store,
        )


def prepare(
    source: PathLike | Location | Source,
    out: PathLike,
    *,
    scheme: SchemeName | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    untrained: Sequence[str] = (),
    is_trained: bool = False,
    activations: Activations = "dynamic",
    rehearse: bool = False,
    force: bool = False,
) -> Prepared:
    """Settle what `checkpoint.quantize` would write with these options, or refuse it.

    `is_trained` says that training has fixed the scheme, so that no option can change it.
    """
    target = out_path(out)
    if dialect is not None:
        require_choice("dialect", dialect, get_args(Dialect))
    writer = WRITERS[dialect] if dialect else writers(one_file=is_one_file(target))[0]
    kind = writer.kinds[0] if scheme is None else scheme
    require_choice("scheme", kind, get_args(SchemeName))
    declared = writer.activations(activations, kind) if kind in FP4_KINDS else activations
    choice = Choice(kind, writer.name, declared)
    if obstacle := choice.obstacle():
        raise CheckpointError(obstacle)
    wishes = Wishes(
        *(
            sorted({each} if isinstance(each, str) else set(each))
            for each in (skip, include, untrained)
        )
    )

    remedy = "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    model = load_original(source, remedy, rehearse)
    assignment = assign(model, choice, wishes)
    findings = assignment.review()
    if (faults := faults_in(findings)) and dialect is None and not (writer.one_file or force):
        for other, found in _working(model, _other_dialects(choice, scheme), wishes):
            cause = f"the {choice.dialect} dialect would not work, as {faults[0].cause}"
            remedy = f"{as_keywords(other.choice.options)} is used instead"
            chosen = Finding("dialect-chosen", faults[0].tensor, cause, remedy, "warning")
            assignment, findings = other, [chosen, *found]
            break
    require_fit(WRITERS[assignment.choice.dialect], target)
    if not force and (faults := refusable(findings)):
        clean = (
            as_keywords(other.choice.options)
            for other, found in _working(model, _nearby(choice), wishes)
            if not any(f.loader and f.code != UNVERIFIED for f in found)
        )
        working = " or ".join(clean)
        use = "Train with weights that give" if is_trained else "Use"
        raise refusal(faults, f"{use} {working}" if working else "No scheme or dialect avoids this")
    findings += assignment.wide_share()
    if declared != activations:
        cause = (
            f"{kind} activations need a scale that only calibration can find, so only the "
            "weights are quantized"
        )
        remedy = (
            "That is fine for memory. For 4-bit products as well, run `fp8kit quantize --calibrate`"
        )
        findings.append(Finding("weights-only", model.config_name, cause, remedy, "warning"))
    return Prepared(assignment, findings, target)


def _other_dialects(usual: Choice, scheme: str | None) -> list[Choice]:
    """What else fits the user's options, in the order of preference."""
    others = (writer for writer in writers(one_file=False) if writer.name != usual.dialect)
    choices = [
        Choice(kind, writer.name, usual.activations)
        for writer in others
        for kind in ((scheme,) if scheme else writer.kinds[:2])
    ]
    return [choice for choice in choices if not choice.obstacle()]


def _nearby(refused: Choice) -> list[Choice]:
    """What to suggest in place of a choice."""
    scheme, dialect, activations = refused
    nearby = folder_choices(scheme, activations) + folder_choices(scheme, "none")
    nearby += folder_choices("channel", activations) + folder_choices("tensor", activations)[1:]
    return [] if WRITERS[dialect].one_file else list(dict.fromkeys(nearby))


def _working(
    model: Source, choices: list[Choice], wishes: Wishes
) -> Iterator[tuple[Assignment, list[Finding]]]:
    """Those of the choices whose results have no fault, each with its warnings."""
    for choice in choices:
        try:
            assignment = assign(model, choice, wishes)
        except CheckpointError:  # in that dialect, nothing is left to quantize
            continue
        if not faults_in(findings := assignment.review()):
            yield assignment, findings
