"""A plan that is ready to be written: its options are checked, and it has passed the gate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._dialects.declaration import Activations, SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect, writers
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.selection import Selection
from fp8kit.checkpoint._plan import Plan
from fp8kit.checkpoint._planning.choosing import Draft, allowed_forms, drafts, ways_out
from fp8kit.checkpoint._planning.from_options import Form, Request, load_original, mostly_wide
from fp8kit.checkpoint._planning.nearest import Scales
from fp8kit.checkpoint._results import Finding, Summary, faults_in
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.destination import OwnStore
from fp8kit.checkpoint._writing.evidence import Evidence, Figure
from fp8kit.checkpoint._writing.output import Output, assemble, is_one_file, out_path, require_fit
from fp8kit.checkpoint._writing.produce import steps_for_layer
from fp8kit.checkpoint._writing.run import Progress, run
from fp8kit.checkpoint._writing.steps import Step


class Prepared(NamedTuple):
    """A draft that has passed the gate, or was `forced` past it, with its warnings and place."""

    original: Source
    request: Request
    draft: Draft
    findings: list[Finding]
    out: Path
    forced: bool

    @property
    def plan(self) -> Plan:
        return self.draft.plan

    def keeping_wide(self, reasons: Mapping[str, str]) -> "Prepared":
        """Plan again, with these weights left wide too, unless `include` asks for them."""
        selection = self.request.selection
        selection = selection._replace(wide={**selection.wide, **reasons})
        request = self.request._replace(selection=selection)
        return _prepare(self.original, request, self.out, self.forced)

    def revised(self, plan: Plan, offers: Sequence[str] = ()) -> "Prepared":
        """The same with a changed plan, which must pass the gate. A refusal makes `offers`."""
        draft = Draft.of(plan, self.draft.form)
        if draft.review.faults and not self.forced:
            raise gate.refusal(draft.review.faults, offers)
        known = {finding.code for finding in self.findings}
        findings = self.findings + [f for f in draft.review.warnings(()) if f.code not in known]
        return self._replace(draft=draft, findings=findings)

    def write(
        self,
        *,
        dry_run: bool = False,
        overwrite: bool = False,
        scheduler: str | None = None,
        progress: Progress | None = None,
        own_store: OwnStore | None = None,
        figure: Figure | None = None,
    ) -> Summary:
        return run(
            self._output(figure),
            self.findings,
            dry_run=dry_run,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
            own_store=own_store,
        )

    def _output(self, figure: Figure | None) -> Output:
        (plan, form, review), selection = self.draft, self.request.selection

        def steps_for(tensor: FileTensor) -> list[Step]:
            layer = plan.layers.get(tensor.name)
            return steps_for_layer(layer, form.writer) if layer else [Step(tensor, tensor)]

        steps = [(tensor, steps_for(tensor)) for tensor in plan.source.tensors.values()]
        last_shard = list(plan.source.shards)[-1]
        for scale in form.writer.cache_tensors(plan):
            steps.append((scale._replace(path=last_shard), [Step(scale, scale)]))
        settings = {
            "command": "quantize",
            **form._asdict(),
            **{option: list(given) for option, given in selection._asdict().items()},
            "producer": "; ".join(sorted({layer.values.name for layer in plan.layers.values()})),
        }
        return assemble(
            plan.source,
            self.out,
            form.writer,
            settings,
            steps,
            review.config,
            plan.layers,
            plan.skipped,
            self.forced,
            Evidence(review.verdicts, figure),
        )


def prepare(
    source: PathLike | Location | Source,
    out: PathLike,
    *,
    scheme: SchemeName | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    wide: Mapping[str, str] = {},
    is_trained: bool = False,
    activations: Activations = "dynamic",
    scales: Scales | None = None,
    rehearse: bool = False,
    force: bool = False,
) -> Prepared:
    """Settle what `checkpoint.quantize` would write with these options, or refuse it.

    `wide` is as in `Selection`, and `is_trained` as in `Request`.
    """
    target = out_path(out)
    if dialect is not None:
        require_choice("dialect", dialect, get_args(Dialect))
    if scheme is not None:
        require_choice("scheme", scheme, get_args(SchemeName))
    dialects = [WRITERS[dialect]] if dialect else writers(one_file=is_one_file(target))
    require_fit(dialects[0], target)
    forms = allowed_forms(dialects, scheme, activations, scales)
    skip, include = (sorted({x} if isinstance(x, str) else set(x)) for x in (skip, include))
    request = Request(forms, Selection(skip, include, wide), activations, scales, is_trained)
    remedy = "use `fp8kit convert` for another dialect, or `fp8kit dequantize` first"
    return _prepare(load_original(source, remedy, rehearse), request, target, force)


def _prepare(model: Source, request: Request, out: Path, force: bool) -> Prepared:
    usual, best = drafts(model, request)
    offers = ways_out(model, request, best)
    if best.review.faults and not force:
        raise gate.refusal(best.review.faults, offers)
    findings = best.review.warnings(offers) + mostly_wide(best.plan, best.form.writer)
    if best.form != usual.form:
        fault = faults_in(usual.review.findings)[0]
        cause = f"{as_keywords(usual.form.options)} would not work, as {fault.cause}"
        remedy = f"{as_keywords(best.form.options)} is used instead"
        findings.insert(0, Finding("dialect-chosen", fault.tensor, cause, remedy, "warning"))
    if best.form.activations != request.activations:
        findings.append(_weights_only(model, best.form, request.is_trained))
    return Prepared(model, request, best, findings, out, force)


def _weights_only(model: Source, form: Form, is_trained: bool) -> Finding:
    cause = f"{form.scheme} inputs need a measured scale, so only the weights are quantized"
    remedy, known = "That is fine for memory", architecture_of(model)
    if known and known.own.generates and not (known.own.generates_in_parts or is_trained):
        remedy += (
            ". For 4-bit products as well, at a cost in accuracy, run `fp8kit quantize --static`"
        )
    return Finding("weights-only", model.config_name, cause, remedy, "warning")
