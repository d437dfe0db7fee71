"""The mixes of FP4, FP8 and wide layers that can be made of one model, and the best that fits."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations, kind_of
from fp8kit.checkpoint._dialects.registry import writers
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.selection import included_by, unit_of
from fp8kit.checkpoint._planning.budget import Option, least_damage
from fp8kit.checkpoint._planning.choosing import Draft, drafts, forms_for_budget, possible_drafts
from fp8kit.checkpoint._planning.from_options import WIDE_IN_BUDGET, Request
from fp8kit.checkpoint._planning.mixes import patterns_by_weight
from fp8kit.checkpoint._results import CheckpointError, faults_in

# For each scheme, how much it harms the model's outputs in each layer, by the weight's name.
Damage: TypeAlias = Mapping[str, Mapping[str, float]]


class Candidate(NamedTuple):
    """A mix, and the options that ask for it."""

    request: Request
    draft: Draft


class Ladder:
    """Each unit of layers that loaders join takes FP4, FP8 or stays wide.

    Attributes:
        rungs: The whole model in each of the two schemes. FP4 comes first.
    """

    def __init__(
        self,
        model: Source,
        request: Request,
        cache: Mapping[str, FileTensor] = {},
        forced: bool = False,
    ) -> None:
        """`request` has the forms of both schemes. Each mix gets the scales in `cache`.

        If it is `forced`, a mix may have the faults that its schemes have alone.
        """
        self._model, self._request, self._cache, self._forced = model, request, cache, forced
        self.rungs = {draft.form.scheme: draft for draft in self._whole_models()}
        self._first = next(iter(self.rungs.values()))
        self._tensors = tensors = self._first.plan.source.tensors
        self._units: dict[str, list[str]] = {}
        for name, tensor in tensors.items():
            if any(name in rung.plan.layers for rung in self.rungs.values()):
                self._units.setdefault(unit_of(model, tensor.module), []).append(name)
        source = self._first.plan.source
        self._never_wide = {
            *included_by(request.selection, source),
            *patterns_by_weight(source, self._first.form.mix),
            *request.origin.stored,
        }

    def _whole_models(self) -> Iterator[Draft]:
        for is_fp4 in True, False:
            forms = tuple(f for f in self._request.forms if (f.scheme in FP4_KINDS) == is_fp4)
            try:
                draft = drafts(self._model, self._request._replace(forms=forms))[1]
            except CheckpointError:
                if not is_fp4:
                    raise
                continue  # no matrix is made of whole blocks
            yield self._with_cache(draft)

    def _with_cache(self, draft: Draft) -> Draft:
        if not self._cache:
            return draft
        return Draft.of(dataclasses.replace(draft.plan, cache=self._cache), draft.form)

    def room_for(self, bits: float) -> int:
        """The `Draft.linear_bytes` that so many bits for each weight come to."""
        weights = sum(weight.size for weight in self._first.linears)
        return math.floor(Fraction(str(bits)) * weights / 8)

    def guessed_damage(self) -> Damage:
        """A stand-in until it is measured: all weights matter alike, and a bit quarters it."""
        return {
            scheme: {
                name: layer.weight.size / 4**layer.scheme.format.bits
                for name, layer in rung.plan.layers.items()
            }
            for scheme, rung in self.rungs.items()
        }

    def smallest(self) -> Candidate:
        """The mix with the fewest bytes that loads. If none does, it is the first rung."""
        choices = [
            {unit: min(menu, key=lambda option: option.nbytes) for unit, menu in menus.items()}
            for menus in self._menus(self.guessed_damage())
        ]
        choices.sort(key=lambda chosen: sum(option.nbytes for option in chosen.values()))
        whole = Candidate(self._request._replace(forms=(self._first.form,)), self._first)
        return next(self._loading(choices), whole)

    def best(self, damage: Damage, room: int) -> Candidate:
        """The least damaged mix that loads and whose `linear_bytes` fit, or else the smallest."""
        chosen_for = {name for names in self._units.values() for name in names}
        free = room - sum(x.nbytes for x in self._first.linears if x.name not in chosen_for)
        choices = [found for menus in self._menus(damage) if (found := least_damage(menus, free))]
        choices.sort(key=lambda chosen: sum(option.damage for option in chosen.values()))
        fitting = (mix for mix in self._loading(choices) if mix.draft.linear_bytes <= room)
        return next(fitting, None) or self.smallest()

    def _loading(self, choices: Sequence[Mapping[str, Option]]) -> Iterator[Candidate]:
        distinct = dict.fromkeys(tuple(x[unit].scheme for unit in self._units) for x in choices)
        mixes = (self._candidate(dict(zip(self._units, x, strict=True))) for x in distinct)
        return filter(None, mixes)

    def _menu(self, names: Sequence[str], damage: Damage) -> list[Option]:
        """A unit's options. A pattern may give it one scheme in both rungs, which counts once."""
        options: dict[object, Option] = {}
        for scheme, rung in reversed(self.rungs.items()):
            if all(name in rung.plan.layers for name in names):
                kinds = tuple(kind_of(rung.plan.layers[name].scheme) for name in names)
                nbytes = sum(map(rung.nbytes, names))
                harm = math.fsum(damage[scheme][name] for name in names)
                options.setdefault(kinds, Option(scheme, nbytes, harm))
        if not options or self._never_wide.isdisjoint(names):
            options[None] = Option(None, sum(self._tensors[name].nbytes for name in names), 0.0)
        return list(options.values())

    def _menus(self, damage: Damage) -> Iterator[dict[str, list[Option]]]:
        """Each unit's options, and then the same with some of them struck off.

        Some loaders need one scheme for all experts, or for all other layers.
        """
        menus = {unit: self._menu(names, damage) for unit, names in self._units.items()}
        schemes = [{*self.rungs}, *({scheme} for scheme in self.rungs)]
        limits = [{*each, *wide} for wide in ([None], []) for each in schemes]
        experts = {u for u, names in self._units.items() if structure.experts_of(names[0])}
        for of_others, of_experts in itertools.product(limits, limits if experts else limits[:1]):
            yield {
                unit: [
                    x for x in menu if x.scheme in (of_experts if unit in experts else of_others)
                ]
                or menu
                for unit, menu in menus.items()
            }

    def _candidate(self, schemes: Mapping[str, str | None]) -> Candidate | None:
        """The mix that gives each unit a scheme, unless it loads worse than those schemes alone."""
        if not (used := [scheme for scheme in self.rungs if scheme in schemes.values()]):
            return None
        by_name = {name: schemes[unit] for unit, names in self._units.items() for name in names}
        form, selection = self.rungs[used[-1]].form, self._request.selection
        if len(used) > 1:
            narrow = [(self._tensors[n].module, x) for n, x in by_name.items() if x == used[0]]
            form = form._replace(mix=(*narrow, *form.mix))
        wide = {name: WIDE_IN_BUDGET for name, scheme in by_name.items() if scheme is None}
        selection = selection._replace(wide={**wide, **selection.wide})
        request = self._request._replace(forms=(form,), selection=selection)
        if not (draft := next(possible_drafts(self._model, [form], request), None)):
            return None
        draft = self._with_cache(draft)
        alone = set().union(*(_faults(self.rungs[scheme]) for scheme in used))
        is_refused = draft.review.faults and not self._forced
        return None if is_refused or _faults(draft) - alone else Candidate(request, draft)


def ladder_of(model: Source, weights_only: bool) -> Ladder:
    """The mixes that `bits` would choose among, with no other options."""
    activations: Activations = "none" if weights_only else "dynamic"
    forms = forms_for_budget(writers(one_file=False)[0], None, activations, None, ())
    return Ladder(model, Request(forms, activations=activations))


def _faults(draft: Draft) -> set[tuple[str | None, str]]:
    return {(fault.loader, fault.code) for fault in faults_in(draft.review.findings)}
