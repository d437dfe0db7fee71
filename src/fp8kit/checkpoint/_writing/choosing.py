"""Chooses a form that the options leave open, and finds options that avoid a refusal."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations
from fp8kit.checkpoint._dialects.registry import WRITERS, writers
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model.comfyui import model_of
from fp8kit.checkpoint._model.layout import template
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.assignment import Assignment, Choice, Wishes, assign
from fp8kit.checkpoint._writing.nearest import NO_SEARCH

_DEFAULT_SCHEMES = ("channel", "block", "tensor")  # from the least error to the most
_MOST_OFFERS = 2


class Planned(NamedTuple):
    """An assignment whose config is mended, and what the gate finds in it."""

    assignment: Assignment
    review: gate.Review

    @staticmethod
    def of(assignment: Assignment) -> "Planned":
        writer = WRITERS[assignment.choice.dialect]
        review = gate.review(assignment.source, assignment.tensors, assignment.config, writer)
        return Planned(replace(assignment, config=review.config), review)


def allowed_choices(
    dialects: Sequence[Writer], scheme: str | None, activations: Activations, searched: bool = False
) -> list[Choice]:
    """The forms that fit these options, the preferred one first. It raises if there is none.

    Scales that are `searched` for rule out the scheme with one scale for a whole tensor.
    """
    choices = [
        Choice(kind, w.name, w.activations(activations, kind) if kind in FP4_KINDS else activations)
        for kind in ((scheme,) if scheme else _DEFAULT_SCHEMES)
        for w in dialects
        if scheme or kind in w.kinds[:2]
    ]
    allowed = [c for c in choices if not (c.obstacle() or (searched and c.scheme == "tensor"))]
    if not allowed:
        raise CheckpointError(choices[0].obstacle() or NO_SEARCH)
    return allowed


def best_plan(model: Source, usual: Planned, others: Sequence[Choice]) -> Planned:
    """The first form that loads everywhere, or else in the model's own library, or else `usual`."""
    best, wishes = usual, usual.assignment.wishes
    if gate.lie_in_the_source(usual.review.faults):
        return usual
    for each in itertools.chain([usual], _plans(model, usual, ((c, wishes) for c in others))):
        if each.review.faults:
            continue
        if not each.review.form_fails_elsewhere:
            return each
        best = each if best.review.faults else best
    return best


def ways_out(
    model: Source, refused: Planned, activations: Activations, searched: bool
) -> Iterator[str]:
    """A few changes of options that do better, as phrases such as "drop `skip`".

    Their results pass the gate. If `refused` does so already, they load in every loader.
    """
    offers = (
        phrase
        for phrase, choice, wishes in _changes(model, refused, activations, searched)
        if (choice, wishes) != (refused.assignment.choice, refused.assignment.wishes)
        for _, review in _plans(model, refused, [(choice, wishes)])
        if review.loads_everywhere or (refused.review.faults and not review.faults)
    )
    return itertools.islice(offers, _MOST_OFFERS)


def _changes(
    model: Source, refused: Planned, activations: Activations, searched: bool
) -> Iterator[tuple[str, Choice, Wishes]]:
    """Each change that is worth planning, the smallest first, with the words for it."""
    assignment = refused.assignment
    choice, wishes = assignment.choice, assignment.wishes
    yield "drop `include`", choice, wishes._replace(include=[])
    yield "drop `skip`", choice, wishes._replace(skip=[])
    if WRITERS[choice.dialect].one_file:
        return

    if activations == "none" and choice.scheme != "nvfp4":
        yield "drop `weights_only`", choice._replace(activations="dynamic"), wishes
    # The same scheme, then the others of the same width, and then the default's.
    alike = FP4_KINDS if choice.scheme in FP4_KINDS else _DEFAULT_SCHEMES
    use = "train with weights that give" if assignment.is_trained else "use"
    for scheme in dict.fromkeys([choice.scheme, *alike, *_DEFAULT_SCHEMES]):
        with contextlib.suppress(CheckpointError):  # the scheme has no such activations
            for other in allowed_choices(writers(one_file=False), scheme, activations, searched):
                yield f"{use} {as_keywords(other.options)}", other, wishes

    faults = refused.review.faults or refused.review.elsewhere
    faulty = {fault.tensor for fault in faults} & assignment.layers.keys()
    patterns = sorted({template(name).replace("#", "*").removesuffix(".weight") for name in faulty})
    if len(patterns) <= 3:
        added = as_keywords({"skip": patterns[0] if len(patterns) == 1 else patterns})
        yield f"add {added}", choice, wishes._replace(skip=[*wishes.skip, *patterns])
    is_known = any(model_of(model, name).scales == "applied" for name in assignment.layers)
    if is_known and refused.review.faults and not searched:
        (other, *_) = allowed_choices(writers(one_file=True), None, activations)
        yield f"write for ComfyUI, with {as_keywords(other.options)}", other, wishes


def _plans(
    model: Source, like: Planned, options: Iterable[tuple[Choice, Wishes]]
) -> Iterator[Planned]:
    for choice, wishes in options:
        try:
            assignment = assign(model, choice, wishes, like.assignment.is_trained)
        except CheckpointError:  # nothing is left to quantize
            continue
        yield Planned.of(assignment)
