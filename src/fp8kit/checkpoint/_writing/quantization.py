"""A whole quantization with any producer: options, the gate, the run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._dialects.declaration import Activations
from fp8kit.checkpoint._dialects.declaration import SchemeName as SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, writers
from fp8kit.checkpoint._dialects.registry import Dialect as Dialect
from fp8kit.checkpoint._files import Location, PathLike, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import Finding, Summary, faults_in
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.assignment import Assignment, Choice, Wishes, assign, load_original
from fp8kit.checkpoint._writing.choosing import Planned, allowed_choices, best_plan, ways_out
from fp8kit.checkpoint._writing.destination import OwnStore
from fp8kit.checkpoint._writing.nearest import Scales
from fp8kit.checkpoint._writing.plan import is_one_file, out_path, plan_quantization, require_fit
from fp8kit.checkpoint._writing.producer import Producer
from fp8kit.checkpoint._writing.run import Progress, run


class Prepared(NamedTuple):
    """A quantization that has passed the gate, or was `forced` past it, and lacks a producer."""

    assignment: Assignment
    findings: list[Finding]
    out: Path
    forced: bool

    def with_cache_scales(self, scales: Mapping[str, float]) -> "Prepared":
        """The same with scales for cached keys and values, if that passes the gate too."""
        planned = Planned.of(self.assignment.with_cache_scales(scales))
        if planned.review.faults and not self.forced:
            raise gate.refusal(planned.review.faults, ["drop `kv_cache`"])
        known = {finding.code for finding in self.findings}
        findings = self.findings + [f for f in planned.review.warnings(()) if f.code not in known]
        return self._replace(assignment=planned.assignment, findings=findings)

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
            plan_quantization(self.assignment, producer, self.out, self.forced),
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
    scales: Scales | None = None,
    rehearse: bool = False,
    force: bool = False,
) -> Prepared:
    """Settle what `checkpoint.quantize` would write with these options, or refuse it.

    `is_trained` says that training has fixed the scheme, so that no option can change it.
    """
    target = out_path(out)
    if dialect is not None:
        require_choice("dialect", dialect, get_args(Dialect))
    if scheme is not None:
        require_choice("scheme", scheme, get_args(SchemeName))
    dialects = [WRITERS[dialect]] if dialect else writers(one_file=is_one_file(target))
    require_fit(dialects[0], target)
    choices = allowed_choices(dialects, scheme, activations, searched := scales == "search")
    wishes = Wishes(
        *(
            sorted({each} if isinstance(each, str) else set(each))
            for each in (skip, include, untrained)
        )
    )

    remedy = "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    model = load_original(source, remedy, rehearse)
    usual = Planned.of(assign(model, choices[0], wishes, is_trained))
    assignment, review = best = best_plan(model, usual, choices[1:])
    offers = ways_out(model, best, activations, searched)
    if review.faults and not force:
        raise gate.refusal(review.faults, offers)
    findings = review.warnings(offers) + assignment.wide_share()
    if assignment.choice != choices[0]:
        fault = faults_in(usual.review.findings)[0]
        cause = f"{as_keywords(choices[0].options)} would not work, as {fault.cause}"
        remedy = f"{as_keywords(assignment.choice.options)} is used instead"
        findings.insert(0, Finding("dialect-chosen", fault.tensor, cause, remedy, "warning"))
    if assignment.choice.activations != activations:
        findings.append(_weights_only(model, assignment.choice))
    return Prepared(assignment, findings, target, force)


def _weights_only(model: Source, choice: Choice) -> Finding:
    cause = f"{choice.scheme} inputs need a measured scale, so only the weights are quantized"
    remedy, known = "That is fine for memory", architecture_of(model)
    if known and known.own.generates and not known.own.generates_in_parts:
        remedy += ". For 4-bit products as well, run `fp8kit quantize --calibrate`"
    return Finding("weights-only", model.config_name, cause, remedy, "warning")
