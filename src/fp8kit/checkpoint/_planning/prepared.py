"""A plan that is ready to be written: its options are checked, and it has passed the gate."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fp8kit._spec import patterns
from fp8kit._spec.messages import as_keywords
from fp8kit._spec.options import require_choice
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations, kind_of
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect, writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Location, PathLike, Source
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.selection import Selection
from fp8kit.checkpoint._plan import Plan
from fp8kit.checkpoint._planning import keeping
from fp8kit.checkpoint._planning.choosing import (
    Draft,
    allowed_forms,
    drafts,
    forms_for_budget,
    ways_out,
)
from fp8kit.checkpoint._planning.computed import as_tensor
from fp8kit.checkpoint._planning.from_options import AS_STORED, Form, Request, mostly_wide
from fp8kit.checkpoint._planning.ladder import Candidate, Ladder
from fp8kit.checkpoint._planning.mixes import Schemes, split_schemes
from fp8kit.checkpoint._planning.nearest import Scales
from fp8kit.checkpoint._planning.origin import Origin, load_origin
from fp8kit.checkpoint._planning.rescaling import (
    Factors,
    is_rescaled,
    rescaled_origin,
    rescaled_source,
)
from fp8kit.checkpoint._results import CheckpointError, Finding, Summary, faults_in
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.destination import OwnStore
from fp8kit.checkpoint._writing.evidence import LONGEST_FIGURE, Evidence, Figure
from fp8kit.checkpoint._writing.output import Output, assemble, is_one_file, out_path, require_fit
from fp8kit.checkpoint._writing.produce import steps_for_plan
from fp8kit.checkpoint._writing.run import Progress, run
from fp8kit.checkpoint._writing.steps import Merge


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
        return self._again(self.original, self.request._replace(selection=selection))

    def rescaled(self, factors: Mapping[str, Factors]) -> "Prepared":
        """Plan again, for the model with these tensors multiplied."""
        request = self.request._replace(origin=rescaled_origin(self.request.origin, factors))
        return self._again(rescaled_source(self.original, factors), request)

    def ladder(self) -> Ladder:
        """The mixes that it could become, if it was prepared `for_budget`."""
        return Ladder(self.original, self.request, self.plan.cache, self.forced)

    def with_mix(self, mix: Candidate) -> "Prepared":
        """Plan again, as one of those mixes."""
        return self._again(self.original, mix.request)

    def _again(self, model: Source, request: Request) -> "Prepared":
        new, cache = _prepare(model, request, self.out, self.forced), self.plan.cache
        return new.revised(dataclasses.replace(new.plan, cache=cache)) if cache else new

    @property
    def most_bytes(self) -> int:
        """What all of the result's files take, with any figure in its card."""
        output = self.output(LONGEST_FIGURE)
        return sum(shard.nbytes for shard in output.shards) + output.small_bytes

    def revised(self, plan: Plan, offers: Sequence[str] = ()) -> "Prepared":
        """The same with a changed plan, which must pass the gate. A refusal makes `offers`."""
        for name in (name for name, layer in plan.layers.items() if layer.scheme.packed):
            raise ValueError(
                f"{name} has a packed scheme, but producers give a byte for each code: use "
                "`unpacked_scheme`, and set `packed` on the layer"
            )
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
            self.output(figure),
            self.findings,
            dry_run=dry_run,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
            own_store=own_store,
        )

    def output(self, figure: Figure | None = None) -> Output:
        """The files that `write` makes."""
        (plan, form, review), selection = self.draft, self.request.selection
        origin, tensors = self.request.origin, plan.source.tensors
        merges = {
            name: Merge(
                tensor, tensor, as_tensor(origin.before[name], tensor), as_tensor(update, tensor)
            )
            for name, update in origin.adapter.updates.items()
            for tensor in [tensors[name]]
        }
        steps = steps_for_plan(plan, form.writer, merges)
        settings: dict[str, object] = {
            "command": "quantize",
            "scheme": "+".join(sorted({kind_of(x.scheme) for x in plan.layers.values()})),
            "dialect": form.dialect,
            "activations": self.request.activations if origin.stored else form.activations,
            **({"mix": [list(entry) for entry in form.mix]} if form.mix else {}),
            **{option: list(given) for option, given in selection._asdict().items()},
            "producer": "; ".join(sorted({layer.values.name for layer in plan.layers.values()})),
        }
        if origin.stored:
            settings["requantized"] = True
        if origin.is_rescaled:
            settings["rescaled"] = True
        if stamps := origin.adapter.stamps:  # a run resumes only with the same adapter
            settings["adapter"] = [[each.size, each.modified] for each in stamps.values() if each]
        return assemble(
            plan.source,
            self.out,
            form.writer,
            settings,
            steps,
            review.config,
            {name: kind_of(layer.scheme) for name, layer in plan.layers.items()},
            plan.skipped,
            self.forced,
            Evidence(review.verdicts, figure),
        )


def prepare(
    source: PathLike | Location | Source,
    out: PathLike,
    *,
    scheme: Schemes | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    wide: Mapping[str, str] = {},
    is_trained: bool = False,
    activations: Activations = "dynamic",
    scales: Scales | None = None,
    is_calibrated: bool = False,
    for_budget: bool = False,
    requantize: bool = False,
    adapter: PathLike | None = None,
    rehearse: bool = False,
    force: bool = False,
) -> Prepared:
    """Settle what `checkpoint.quantize` would write with these options, or refuse it.

    `wide` is as in `Selection`, and `is_trained` as in `Request`. A quantized source is refused
    without `requantize`, which is only for callers that keep the producers of its stored layers.
    If it `is_calibrated`, the caller decides whether there is anything to do for such a source.
    With `for_budget`, the result is only a start, from which `fitted` makes a mix.
    """
    target = out_path(out)
    require_options(target, scheme, dialect, activations, scales, for_budget)
    rest, mix = split_schemes(scheme)
    skip, include = patterns.listed(skip), patterns.listed(include)
    remedy: str | None = "use the original model, or else `fp8kit dequantize`'s result"
    if requantize:
        is_changed = rest or mix or skip or adapter is not None or activations == "none"
        remedy = "name a `scheme` or an `adapter`, or use `fp8kit convert` for another dialect"
        remedy = None if is_changed or is_calibrated else remedy
    model, origin = load_origin(source, remedy, rehearse, adapter)
    dialects = _dialects(target, dialect, model)
    forms = _forms(dialects, scheme, activations, scales, for_budget)
    if origin.stored and for_budget:
        if rest in (None, *FP4_KINDS):  # the layers that do not go to FP4 keep their bytes
            forms = (
                forms[0]._replace(scheme=AS_STORED),
                *(f for f in forms if f.scheme in FP4_KINDS),
            )
    elif origin.stored and not rest:
        if not (mix or dialect):
            dialects.sort(key=lambda writer: not _is_own_dialect(writer, origin))
        forms = allowed_forms(dialects, AS_STORED, activations, scales, mix)
    request = Request(
        forms, Selection(skip, include, wide), activations, scales, is_trained, origin
    )
    return _prepare(model, request, target, force)


def require_options(
    out: Path,
    scheme: Schemes | None,
    dialect: Dialect | None,
    activations: Activations,
    scales: Scales | None,
    for_budget: bool = False,
) -> None:
    """Raise on options that suit no model, before one is downloaded."""
    if dialect is not None:
        require_choice("dialect", dialect, get_args(Dialect))
    dialects = _dialects(out, dialect)
    require_fit(dialects[0], out)
    _forms(dialects, scheme, activations, scales, for_budget)


def _dialects(out: Path, dialect: Dialect | None, model: Source | None = None) -> list[Writer]:
    if dialect:
        return [WRITERS[dialect]]
    fitting = writers(one_file=is_one_file(out), model=model)
    return [writer for writer in fitting if writer.library == diffusers.LIBRARY] or fitting


def _forms(
    dialects: Sequence[Writer],
    scheme: Schemes | None,
    activations: Activations,
    scales: Scales | None,
    for_budget: bool,
) -> tuple[Form, ...]:
    rest, mix = split_schemes(scheme)
    if for_budget:
        return forms_for_budget(dialects[0], rest, activations, scales, mix)
    return allowed_forms(dialects, rest, activations, scales, mix)


def _is_own_dialect(writer: Writer, origin: Origin) -> bool:
    """Whether a quantized source is in this dialect, in a form that can be written again."""
    layers = origin.stored.values()
    return (
        origin.parsed is not None
        and origin.parsed.dialect == writer.name
        and (writer.mixes or len({layer.form for layer in layers}) == 1)
        and not any(keeping.obstacle(layer, writer) for layer in layers)
    )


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
    bare = (x for x in best.plan.layers.values() if x.scheme.tensor_scale and not x.inputs)
    if request.activations != "none" and any(bare):
        findings.append(_weights_only(model, request))
    if request.origin.adapter.stamps and not request.origin.is_rescaled and is_rescaled(model):
        cause = "the source was rescaled, so an adapter for its original model does not fit it"
        remedy = "Unless it was trained on this source, merge it into the original, with `rescale`"
        if not force:
            raise CheckpointError(f"{cause}. {remedy}. If it was, pass `force=True`")
        findings.append(Finding("rescaled-source", model.config_name, cause, remedy, "warning"))
    if parsed := request.origin.parsed:
        findings += [*request.origin.findings, *keeping.dropped(parsed, best.plan, ())]
    return Prepared(model, request, best, findings, out, force)


def _weights_only(model: Source, request: Request) -> Finding:
    cause = "nvfp4 inputs need a measured scale, so only the weights are quantized"
    remedy, known = "That is fine for memory", architecture_of(model)
    can_calibrate = not (request.is_trained or request.origin.before)
    if known and known.own.generates and can_calibrate and not known.own.generates_in_parts:
        remedy += (
            ". For 4-bit products as well, at a cost in accuracy, run `fp8kit quantize --static`"
        )
    return Finding("weights-only", model.config_name, cause, remedy, "warning")
