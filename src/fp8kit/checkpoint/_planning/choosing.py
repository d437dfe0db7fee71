"""Chooses a form that the options leave open, and finds options that avoid a refusal."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations
from fp8kit.checkpoint._dialects.registry import writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.comfyui import model_of
from fp8kit.checkpoint._model.layout import template
from fp8kit.checkpoint._model.selection import Selection, unit_of
from fp8kit.checkpoint._model.structure import role_of
from fp8kit.checkpoint._plan import Plan
from fp8kit.checkpoint._planning.departure import Departure, departure_from
from fp8kit.checkpoint._planning.from_options import Form, Request, plan_from_options
from fp8kit.checkpoint._planning.mixes import Mix
from fp8kit.checkpoint._planning.nearest import NO_SEARCH, Scales
from fp8kit.checkpoint._results import CheckpointError, faults_in
from fp8kit.checkpoint._writing import gate

_DEFAULT_SCHEMES = ("channel", "block", "tensor")  # from the least error to the most
_MOST_OFFERS = 2


class Draft(NamedTuple):
    """A plan in one form, and what the gate finds in the checkpoint that it would give."""

    plan: Plan
    form: Form
    review: gate.Review

    @staticmethod
    def of(plan: Plan, form: Form) -> "Draft":
        writer, quantization = form.writer, form.writer.config(plan)
        config = quantization and plan.source.config_with(quantization)
        return Draft(plan, form, gate.review(plan.source, writer.tensors(plan), config, writer))

    @property
    def size(self) -> int:
        """The bytes of the checkpoint's tensors."""
        return sum(tensor.nbytes for tensor in self.form.writer.tensors(self.plan))

    def nbytes(self, name: str) -> int:
        """What a tensor takes in the checkpoint, with any scales."""
        if layer := self.plan.layers.get(name):
            return sum(part.nbytes for part in self.form.writer.parts(layer).tensors)
        return self.plan.source.tensors[name].nbytes

    @property
    def linears(self) -> list[FileTensor]:
        """The weights that `bits` counts: a head or a tower only if it is quantized."""
        source, tensors = self.plan.source, self.plan.source.tensors.values()
        return [x for x in tensors if x.name in self.plan.layers or role_of(x, source) == "linear"]

    @property
    def linear_bytes(self) -> int:
        return sum(self.nbytes(weight.name) for weight in self.linears)

    @property
    def bits(self) -> Fraction:
        """For each weight of the linear layers, with their scales."""
        return Fraction(8 * self.linear_bytes, sum(weight.size for weight in self.linears))

    @property
    def obstacle(self) -> str | None:
        """Why a loader that has this model would not load the checkpoint, if one would not."""
        faults = faults_in(self.review.findings)
        return next((fault.cause for fault in faults if fault.code != "unsupported-model"), None)

    @property
    def departure(self) -> Departure | None:
        return departure_from(self.plan, self.review.config)

    def unit_of(self, module: str) -> str:
        """The same name for all modules that must be quantized together or not at all."""
        return unit_of(self.plan.source, module)


def draft_of(model: Source, scheme: str, weights_only: bool, skip: Sequence[str] = ()) -> Draft:
    """What `quantize` would write to a folder with these options, even if it would refuse to."""
    activations: Activations = "none" if weights_only else "dynamic"
    forms = allowed_forms(writers(one_file=False), scheme, activations)
    return drafts(model, Request(forms, Selection(skip), activations))[1]


def allowed_forms(
    dialects: Sequence[Writer],
    scheme: str | None,
    activations: Activations,
    scales: Scales | None = None,
    mix: Mix = (),
) -> tuple[Form, ...]:
    """The forms that fit these options, the preferred one first. It raises if there is none."""
    forms = [
        Form(kind, w.name, activations, mix)
        if mix or kind not in FP4_KINDS
        else Form(kind, w.name, w.activations(activations, kind))
        for kind in ((scheme,) if scheme else _DEFAULT_SCHEMES)
        for w in dialects
        if scheme or kind in w.kinds[:2]
    ]
    allowed = [
        f for f in forms if not (f.obstacle() or (scales == "search" and "tensor" in f.kinds))
    ]
    if not allowed:
        raise CheckpointError(forms[0].obstacle() or NO_SEARCH)
    return tuple(allowed)


def forms_for_budget(
    writer: Writer, scheme: str | None, activations: Activations, scales: Scales | None, mix: Mix
) -> tuple[Form, ...]:
    """The forms in FP8, and then those in FP4. A `scheme` replaces the default of its width."""
    if not writer.mixes:
        raise CheckpointError(
            f"`bits` and `size` mix schemes, and the {writer.name} dialect declares one for all "
            "layers: drop `dialect`"
        )
    fp8, fp4 = (None, [scheme]) if scheme in FP4_KINDS else (scheme, ["nvfp4", "mxfp4"])
    # Whatever FP4 layers do with their inputs, the FP8 layers beside them may quantize theirs.
    first, *others = (Form(str(kind), writer.name, activations, mix) for kind in fp4)
    if obstacle := first.obstacle():
        raise CheckpointError(obstacle)
    in_fp8 = allowed_forms([writer], fp8, activations, scales, mix)
    return *in_fp8, first, *(form for form in others if not form.obstacle())


def drafts(model: Source, request: Request) -> tuple[Draft, Draft]:
    """The draft in the preferred form, and the best one.

    That is the first which loads everywhere, or else in the model's own library, or else the same.
    """
    preferred, *others = request.forms
    best = usual = Draft.of(plan_from_options(model, preferred, request), preferred)
    if gate.lie_in_the_source(usual.review.faults):
        return usual, usual
    for each in itertools.chain([usual], possible_drafts(model, others, request)):
        if each.review.faults:
            continue
        if not each.review.form_fails_elsewhere:
            return usual, each
        best = each if best.review.faults else best
    return usual, best


def ways_out(model: Source, request: Request, refused: Draft) -> Iterator[str]:
    """A few changes of options that do better, as phrases such as "drop `skip`".

    Their results pass the gate. If `refused` does so already, they load in every loader.
    """
    offers = (
        phrase
        for phrase, form, selection in _changes(model, request, refused)
        if (form, selection) != (refused.form, request.selection)
        for *_, review in possible_drafts(model, [form], request._replace(selection=selection))
        if review.loads_everywhere or (refused.review.faults and not review.faults)
    )
    return itertools.islice(offers, _MOST_OFFERS)


def _changes(
    model: Source, request: Request, refused: Draft
) -> Iterator[tuple[str, Form, Selection]]:
    """Each change that is worth planning, the smallest first, with the words for it."""
    form, layers = refused.form, refused.plan.layers
    selection, activations = request.selection, request.activations
    yield "drop `include`", form, selection._replace(include=[])
    yield "drop `skip`", form, selection._replace(skip=[])
    if form.writer.one_file:
        return

    if activations == "none" and "nvfp4" not in form.kinds:
        yield "drop `weights_only`", form._replace(activations="dynamic"), selection
    for kind in FP4_KINDS if {kind for _, kind in form.mix} & {*FP4_KINDS} else ():
        mix = tuple((pattern, kind if old in FP4_KINDS else old) for pattern, old in form.mix)
        yield f"use {kind} for the patterns in FP4", form._replace(mix=mix), selection
    # The same scheme, then the others of the same width, and then the default's.
    alike = FP4_KINDS if form.scheme in FP4_KINDS else _DEFAULT_SCHEMES
    use = "train with weights that give" if request.is_trained else "use"
    for scheme in dict.fromkeys([*form.kinds[:1], *alike, *_DEFAULT_SCHEMES]):
        with contextlib.suppress(CheckpointError):  # the scheme has no such activations
            for other in allowed_forms(
                writers(one_file=False, model=model), scheme, activations, request.scales
            ):
                yield f"{use} {as_keywords(other.options)}", other, selection

    faults = refused.review.faults or refused.review.elsewhere
    faulty = {fault.tensor for fault in faults} & layers.keys()
    patterns = sorted({template(name).replace("#", "*").removesuffix(".weight") for name in faulty})
    if len(patterns) <= 3:
        added = as_keywords({"skip": patterns[0] if len(patterns) == 1 else patterns})
        yield f"add {added}", form, selection._replace(skip=[*selection.skip, *patterns])
    if activations == "static" and refused.review.faults and not request.is_trained:
        yield "drop `static`", form._replace(activations="dynamic"), selection
    is_known = any(model_of(model, name).scales == "applied" for name in layers)
    if (is_known or model.config is None) and refused.review.faults and request.scales != "search":
        (other, *_) = allowed_forms(writers(one_file=True), None, activations)
        yield (
            f"write a .safetensors file for ComfyUI, with {as_keywords(other.options)}",
            other,
            selection,
        )


def possible_drafts(model: Source, forms: Iterable[Form], request: Request) -> Iterator[Draft]:
    """The drafts in those of these forms that have one."""
    for form in forms:
        try:
            draft = Draft.of(plan_from_options(model, form, request), form)
        except CheckpointError:  # nothing is left to quantize, or the dialect cannot hold it
            continue
        yield draft
